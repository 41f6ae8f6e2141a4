"""Bring Slurm's nodes and Google's machines back into agreement."""
