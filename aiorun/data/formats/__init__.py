"""Readers for files of records. All of this blocks, except the stage that runs it off the loop."""
