"""Tools for working on fairslice. None of this ships."""
