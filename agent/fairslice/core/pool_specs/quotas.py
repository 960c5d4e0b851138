"""What Kubernetes' own ResourceQuota and LimitRange make of fairslice's resources."""

from collections.abc import Iterator

from fairslice.core.errors import InputError
from fairslice.core.requests.fields import Field, FieldPath
from fairslice.core.requests.request import MEMORY_RESOURCE, PREFIX, RESOURCE
from fairslice.core.units import parse_quantity, slices_for

QUOTA_KEY = f"requests.{RESOURCE}"


def doubts(item: object) -> Iterator[tuple[FieldPath, str]]:
    """The entries of such an object that do not do what they seem to. Other kinds have none."""
    root = Field(item)
    if root["kind"].value == "ResourceQuota":
        for key, entry in root["spec"]["hard"].entries().items():
            if PREFIX in str(key) and key != QUOTA_KEY:
                cure = f"{QUOTA_KEY}{_in_slices(key, entry.value)}, in units of 256Mi"
                yield (
                    entry.path,
                    f"this counts nothing, since a quota sees only the requested slices: write {cure}",
                )
    elif root["kind"].value == "LimitRange":
        for limit in root["spec"]["limits"].items("[{type: Container}]", 100):
            entries = (each for group in limit.entries().values() for each in group.entries().items())
            for entry in (entry for key, entry in entries if str(key).startswith(PREFIX)):
                cause = "a LimitRange applies this to every container, so each would need a GPU"
                yield entry.path, f"{cause}: remove it, and use a Pool or a ResourceQuota on {QUOTA_KEY}"


def _in_slices(key: str, amount: object) -> str:
    try:
        size = int(parse_quantity(str(amount)))
    except (InputError, ValueError):
        return ""
    return f": {slices_for(size) if key.endswith(MEMORY_RESOURCE) else size}"
