"""Checks of a `cluster`, of a `host` and of a `gpu`."""
