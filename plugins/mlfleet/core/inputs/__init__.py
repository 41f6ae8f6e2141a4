"""Read and check what users write: files, arguments and source folders."""
