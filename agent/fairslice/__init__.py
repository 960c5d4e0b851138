"""Share NVIDIA GPUs between containers. The command line is the interface: every module here is private."""
