"""Resizing a running container's memory, and lending what is idle."""
