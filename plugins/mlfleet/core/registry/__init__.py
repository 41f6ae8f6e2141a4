"""How a system declares itself to the code that loops over all systems."""
