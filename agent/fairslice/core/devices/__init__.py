"""GPUs and their health."""
