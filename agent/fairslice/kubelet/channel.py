"""Connections to the kubelet's sockets."""

from pathlib import Path

import grpc


class KubeletError(Exception):
    """The kubelet did not answer, or refused."""


def dial(socket_path: Path) -> grpc.aio.Channel:
    """A channel for one call. A kept one would back off for minutes while the kubelet restarts."""
    options = [
        ("grpc.default_authority", "localhost"),  # Go's server refuses the default, the socket's path
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", 64 << 20),  # a full node lists each slice as a device
    ]
    return grpc.aio.insecure_channel(f"unix:{socket_path}", options=options)
