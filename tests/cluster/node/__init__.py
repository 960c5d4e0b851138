"""The agent, under a real kubelet."""
