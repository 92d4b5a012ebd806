"""Ops and graph functions."""
