"""Remove the machines of nodes that Slurm powers down."""
