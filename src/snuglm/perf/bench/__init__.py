"""Benchmarks: the ceiling, a small MLP and a real step."""
