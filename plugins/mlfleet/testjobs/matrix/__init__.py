"""The file that lists a suite's tests."""
