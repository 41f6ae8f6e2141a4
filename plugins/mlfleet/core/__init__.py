"""The observe-decide-act loop and what every system shares. Internal: see docs/architecture.md."""
