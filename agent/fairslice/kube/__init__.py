"""The adapter for the API server, and the only home of the Kubernetes client."""
