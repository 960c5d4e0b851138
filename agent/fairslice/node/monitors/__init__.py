"""Notices trouble and sends Events."""
