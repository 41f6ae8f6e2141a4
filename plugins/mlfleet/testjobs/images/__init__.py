"""What a registry knows of a container image: its digest, and the builds before it."""
