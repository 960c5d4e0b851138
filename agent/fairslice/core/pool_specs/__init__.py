"""What administrators write in Pools, read and checked."""
