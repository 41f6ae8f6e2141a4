"""The observe-decide-act loop, and the operator and the try that run it."""
