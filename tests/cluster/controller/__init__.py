"""The controller, with a real scheduler."""
