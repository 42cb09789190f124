"""How long each optimizer takes to reach the held-out loss of a tuned Adam."""
