"""Each front end turns its callers' requests into grants. None imports another."""
