"""Benchmarks of mslfun against its peers; see docs/benchmarks/."""
