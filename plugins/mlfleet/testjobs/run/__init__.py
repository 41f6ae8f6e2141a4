"""The tasks of a suite's run."""
