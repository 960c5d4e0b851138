"""Shares under MPS, where each tenant has a ceiling of multiprocessors in place of turns."""

from dataclasses import replace

from fairslice.core.shares import Share


def ceiling_percent(share: Share) -> int:
    """A guarantee is never above its limit, so this keeps a client to that too."""
    return max(1, round(100 * share.guarantee))


def outside_mps(share: Share) -> Share:
    """The share of the processes that missed the daemon. Their neighbours take no turns, so only a limit
    keeps them from the neighbours' time."""
    return replace(share, limit=min(share.limit, ceiling_percent(share) / 100))
