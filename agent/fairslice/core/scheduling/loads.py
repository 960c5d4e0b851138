"""How much work each GPU of a node is expected to have, from its tenants' profiles."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fairslice.core.placement.model import Load
from fairslice.core.reports.node_reports import NodeReport
from fairslice.core.reports.profiles import Profile


class Expected(NamedTuple):
    """A container that has its place, and whose workload is remembered."""

    pod_uid: str
    container: str
    gpus: tuple[str, ...]
    profile: Profile


def loads(report: NodeReport, expected: Iterable[Expected]) -> dict[str, Load]:
    """By UUID. A tenant counts by its own profile, else by its workload's, else by the time that it gets."""
    remembered = defaultdict[str, dict[tuple[str | None, str | None], Profile]](dict)
    for each in expected:
        for uuid in each.gpus:
            remembered[uuid][each.pod_uid, each.container] = each.profile
    found = {}
    for gpu in report.gpus:
        unmeasured, side_by_side, work = remembered[gpu.uuid], gpu.sharing != "turns", 0.0
        for tenant in gpu.tenants:
            if tenant.profile:
                unmeasured.pop((tenant.pod_uid, tenant.container), None)
                # A profile outlasts idleness, as of a notebook that trained last night.
                work += tenant.profile.load(side_by_side) if tenant.busy else 0
            elif (tenant.pod_uid, tenant.container) not in unmeasured:
                work += tenant.busy
        work += sum(profile.load(side_by_side) for profile in unmeasured.values())
        found[gpu.uuid] = Load(work, side_by_side, has_ceilings=gpu.sharing == "mps")
    return found
