"""`BFGS` compared with SciPy and optax, on smooth, deterministic losses."""
