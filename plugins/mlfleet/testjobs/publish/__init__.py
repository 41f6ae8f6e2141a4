"""The report and the owners' messages."""
