"""Final loss of one untuned run, relative to tuned baselines."""
