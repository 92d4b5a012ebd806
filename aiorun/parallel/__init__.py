"""Parallel loops, and the choice between threads and processes."""
