"""A real Kubernetes for tests, in namespaces of its own. docs/test-cluster.md is the manual."""
