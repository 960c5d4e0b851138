"""Ordinary programs on outside frameworks. They know nothing of fairslice or of the simulated GPU."""
