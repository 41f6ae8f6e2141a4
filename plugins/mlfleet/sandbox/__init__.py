"""Local stand-ins for the services, for demos and tests. Everything binds to 127.0.0.1."""
