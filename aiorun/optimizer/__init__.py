"""The meta-optimizer and its passes."""
