"""Replays traces of pods through the placement code."""
