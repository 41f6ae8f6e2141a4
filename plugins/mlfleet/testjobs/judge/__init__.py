"""Turn what a job left into a verdict."""
