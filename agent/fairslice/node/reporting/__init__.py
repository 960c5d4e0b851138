"""Metrics, GPUNode and GPUPod."""
