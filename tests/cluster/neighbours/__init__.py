"""fairslice among other people's software."""
