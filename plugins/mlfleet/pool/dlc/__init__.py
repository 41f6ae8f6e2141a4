"""Working beside the requesters and executors of the Deep Learning Containers scheduler: the "old tools"."""
