"""Reading the files that people write."""
