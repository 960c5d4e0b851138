"""The adapter for the NVIDIA driver, and the only home of pynvml."""
