"""Which GPU of one node a request gets, and whose the allocation is."""
