"""A real Kubernetes for tests, in namespaces of its own. docs/development/test-cluster.md is the manual."""
