"""Where work runs: threads, processes and the memory they share."""
