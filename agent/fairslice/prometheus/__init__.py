"""Reads fairslice's own metrics back from Prometheus."""
