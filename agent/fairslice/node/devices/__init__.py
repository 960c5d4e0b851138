"""Finds and samples the GPUs."""
