"""Sizes and times, and how people write them."""

import math
import re
from decimal import Decimal

from fairslice.core.errors import InputError, quoted

MIB = 1 << 20
GIB = 1 << 30

# The kubelet stores slice IDs across upgrades, so their size can never change.
SLICE_BYTES = 256 * MIB

US = 1_000
MS = 1_000_000
SECOND = 1_000_000_000

_QUANTITY = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) *(?:([KMGTk])(i?)B?)?")
_API_QUANTITY = re.compile(r"([+-]?[0-9.]+(?:[eE][+-]?[0-9]{1,12})?)([numkMGTPE]?|[KMGTPE]i)")


def parse_quantity(text: object) -> Decimal:
    """A quantity as the API server writes it: `500m`, `1k`, `16Gi`. It accepts 1e999, which is cut."""
    match = _API_QUANTITY.fullmatch(str(text))
    if not match:
        raise InputError(f"{quoted(text)} is not a quantity")
    number, suffix = _cut(Decimal(match[1])), match[2]
    if suffix.endswith("i"):
        return _cut(number * Decimal(1024) ** (" KMGTPE".index(suffix[0])))
    return _cut(number * Decimal(1000) ** ("num kMGTPE".index(suffix or " ") - 3))


def _cut(number: Decimal) -> Decimal:
    return max(Decimal(-(2**63)), min(number, Decimal(2**63)))


def parse_bytes(text: str) -> int:
    """Read a size the way Kubernetes does (`512Mi`, `1.5Gi`, `2G`), with or without a final `B`."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match:
        raise InputError(f"{quoted(text)} is not a size: write it like 512Mi or 4Gi")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    size_bytes: int = math.ceil(Decimal(number) * (1024 if binary else 1000) ** power)
    if size_bytes < MIB:
        # Almost always a forgotten unit. Rounding it up to a slice would hide the mistake.
        raise InputError(f"{quoted(text)} is less than 1Mi: give a size with its unit, like 512Mi or 4Gi")
    return size_bytes


def format_bytes(size_bytes: int) -> str:
    if size_bytes >= GIB:
        return f"{round(size_bytes / GIB, 2):g}Gi"
    return f"{round(size_bytes / MIB, 1):g}Mi"


def format_duration(seconds: float) -> str:
    """In the largest unit of which there are two."""
    for unit, unit_s in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds // unit_s:.0f}{unit}"
    return f"{max(0, int(seconds))}s"


def slices_for(size_bytes: int) -> int:
    """The fewest slices that hold this much."""
    return -(-size_bytes // SLICE_BYTES)


def parse_duration_s(text: object) -> int:
    """Like `30m`, `12h`, `1h30m` or `7d`, as Prometheus writes it."""
    words = str(text).strip().lower()
    if not re.fullmatch(r"([0-9]{1,9} ?[smhdw] ?){1,5}", words):
        raise InputError(
            f"{quoted(text)} is not a length of time: write it with its unit, like 30m, 12h or 7d"
        )
    units_s = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
    return sum(int(count) * units_s[unit] for count, unit in re.findall(r"([0-9]+) ?(\w)", words))


def whole_slices(size_bytes: int) -> int:
    """The bytes, rounded up to slices."""
    return slices_for(size_bytes) * SLICE_BYTES
