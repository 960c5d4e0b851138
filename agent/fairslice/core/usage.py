"""What a tenant has used."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Usage:
    """Use of one GPU."""

    # Sums over some period
    gpu_ns: int = 0
    wait_ns: int = 0
    refusals: int = 0
    refused_bytes: int = 0  # the size of the latest refusal

    # Levels at its end
    used_bytes: int = 0
    unseen_bytes: int = 0  # the part of that which no hooked call asked for
    running_ns: int = 0  # of the oldest unfinished kernel

    def beside(self, other: "Usage") -> "Usage":
        """The use of two processes or tenants together."""
        return Usage(
            self.gpu_ns + other.gpu_ns,
            self.wait_ns + other.wait_ns,
            self.refusals + other.refusals,
            other.refused_bytes or self.refused_bytes,
            self.used_bytes + other.used_bytes,
            self.unseen_bytes + other.unseen_bytes,
            max(self.running_ns, other.running_ns),
        )

    def ended(self) -> "Usage":
        return replace(self, used_bytes=0, unseen_bytes=0, running_ns=0)

    def then(self, later: "Usage") -> "Usage":
        return self.ended().beside(later)
