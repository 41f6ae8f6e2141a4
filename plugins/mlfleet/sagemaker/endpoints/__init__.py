"""Real-time endpoints for tests. A model, a config and an endpoint that are made together share one name."""
