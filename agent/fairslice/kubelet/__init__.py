"""The adapter for the kubelet, and the only home of its gRPC APIs."""
