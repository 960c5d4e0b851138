"""What runs in the child processes that use the GPU."""
