"""Time and memory against Keras's Adam and optax, as ratios measured side by side."""
