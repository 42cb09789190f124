"""The directions, each of which computes the d of x ← x − η·d from gradients."""
