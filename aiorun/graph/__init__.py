"""Immutable dataflow graphs, and the proof that a function is pure."""
