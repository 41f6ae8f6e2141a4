"""The drills of endpoints: a kill, a mark and a time-out, while one is being created and while it serves."""
