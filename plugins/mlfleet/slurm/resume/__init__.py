"""Start the machines of the nodes that Slurm is powering up, and hand back those that cannot be had."""
