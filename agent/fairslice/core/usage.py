"""What a tenant has used."""

from dataclasses import dataclass


@dataclass
class Usage:
    """One tenant's use of one GPU. The first three are sums over some period; the rest are levels."""

    gpu_ns: int = 0
    wait_ns: int = 0
    refusals: int = 0
    used_bytes: int = 0
    refused_bytes: int = 0  # the size of the latest refusal

    def add(self, later: "Usage") -> None:
        self.gpu_ns += later.gpu_ns
        self.wait_ns += later.wait_ns
        self.refusals += later.refusals
        self.used_bytes = later.used_bytes
        self.refused_bytes = later.refused_bytes or self.refused_bytes
