"""End-to-end tests. This is a package so that the cluster stops when its last test has run."""
