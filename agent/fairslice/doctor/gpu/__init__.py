"""Tries on a real GPU what fairslice assumes of NVIDIA's driver and hardware.

Each module holds one subject: its checks, which run in the doctor and give findings, and their probes, which
are generators that run in child processes on the GPU. A check measures the same way on any GPU.
"""
