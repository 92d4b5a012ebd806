"""Side-by-side timings: run `make bench`."""
