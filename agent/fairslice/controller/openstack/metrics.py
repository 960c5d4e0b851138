"""The metrics of the sync. Every replica names the projects, so that a new leader leaves no gap in a bill."""

from fairslice.core.reports.node_reports import OpenStackMachine
from fairslice.service.exposition import Row, Table

_PREFIX = "fairslice_openstack_"

# fmt: off
NAMESPACES = Table[None](_PREFIX, ["namespace", "project_id"], [
    Row("namespace_info", "Always 1: the project that a namespace is tied to.", lambda _: 1),
])

PARTS = Table[list[str]](_PREFIX, ["part"], [
    Row("synced", "1 if the last round of `entitlements`, `consumption` or `machines` found no problem.",
        lambda problems: not problems),
])

MACHINES = Table[OpenStackMachine](_PREFIX, ["node"], [
    Row("missing_gpus", "GPUs that its flavor promises and NVML does not show.", lambda m: m.missing_gpus),
])
# fmt: on
