"""Carries out resizes and loans."""
