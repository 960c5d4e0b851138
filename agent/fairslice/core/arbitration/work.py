"""Whose work ran on a GPU in a span of time.

Each process times its own work. That is exact while it has the GPU to itself, and an estimate in company.
So the arbiter takes the figures as claims, and grants no more than the span holds.
"""

from collections.abc import Sequence

from fairslice.core.arbitration.lag import by_gpu
from fairslice.core.arbitration.protocol import POLL_NS
from fairslice.core.arbitration.tenant_state import TenantState
from fairslice.core.units import MS

# In company a kernel may have waited for most of its age, so it is claimed as it ends. The claim is then
# granted in the spans that follow, up to this much.
LONGEST_CLAIM_NS = 250 * MS
# The driver gives each process with work a slice of about this length. A switch takes this part of one.
SLICE_NS, SWITCH = 2 * MS, 0.0125
# A tenant that was seen to run a kernel for longer than a slice is taken to, for this much of its time alone.
LONG_FOR_NS = 60 * MS
LONGEST_ROUNDS = 4  # of slices, that a short kernel may wait for


def measure(busy: Sequence[TenantState], elapsed_ns: int) -> None:
    """Sets `worked_ns`, `others_ns` and `company` of each."""
    for tenant in busy:
        tenant.read_progress(elapsed_ns)
        tenant.worked_ns = float(max(0, elapsed_ns - tenant.gap_ns))
        tenant.others_ns, tenant.company = 0.0, False
    rivals = by_gpu(busy).values()
    for there in rivals:
        if len(there) == 1:
            _grant(there[0], there[0].unbilled_ns + there[0].running_ns)
        elif all(tenant.concurrent for tenant in there):
            slowdown = max(1, sum([tenant.size for tenant in there]))
            for tenant in there:
                _grant(tenant, tenant.unbilled_ns + tenant.running_ns / slowdown)
        else:
            _divide(there, elapsed_ns)
    for there in rivals:
        if len(there) > 1:
            all_ns = sum([tenant.worked_ns for tenant in there])
            for tenant in there:
                tenant.company, tenant.others_ns = True, max(tenant.others_ns, all_ns - tenant.worked_ns)
    for tenant in busy:
        most_ns = LONGEST_CLAIM_NS if tenant.company else POLL_NS
        tenant.unbilled_ns = max(min(tenant.unbilled_ns - tenant.worked_ns, most_ns), -tenant.running_ns)
        if not tenant.company:
            is_long = min(tenant.running_ns, tenant.alone_for_ns + elapsed_ns) > SLICE_NS
            tenant.long_for_ns = LONG_FOR_NS if is_long else tenant.long_for_ns - elapsed_ns


def _grant(tenant: TenantState, most_ns: float) -> None:
    if most_ns < tenant.worked_ns:
        tenant.worked_ns = max(0.0, most_ns)


def _divide(there: Sequence[TenantState], elapsed_ns: int) -> None:
    """Short kernels are taken at their estimates. Long ones are seldom timed alone, nor are those of a dense
    tenant with several processes, so their tenants divide what is left, for as long as they have work."""
    slices, estimated, rest = sum([tenant.slices for tenant in there]), [], []
    for tenant in there:
        is_long = tenant.long_for_ns > 0 or tenant.running_ns > LONGEST_ROUNDS * slices * SLICE_NS
        if tenant.duty_cycle.sparse and is_long:
            _grant(tenant, min(tenant.unbilled_ns, POLL_NS + elapsed_ns) + tenant.running_ns)
        elif is_long or (tenant.slices > 1 and not tenant.duty_cycle.sparse):
            _grant(tenant, elapsed_ns * tenant.duty_cycle.busy_part)
        else:
            _grant(tenant, tenant.unbilled_ns)
            estimated.append(tenant)
            continue
        rest.append(tenant)
    # Whatever the others claim, they had no slice of the dense ones'.
    taken = sum([tenant.slices for tenant in rest if not tenant.duty_cycle.sparse])
    for tenant in estimated:
        _grant(tenant, elapsed_ns * tenant.slices / (tenant.slices + taken))
    _fill(rest, _fill(estimated, elapsed_ns) / (1 + slices * SWITCH))
    for tenant in rest:
        if not tenant.duty_cycle.sparse:
            tenant.unbilled_ns = tenant.worked_ns


def _fill(tenants: list[TenantState], left_ns: float) -> float:
    """Gives each process an even part, as far as it claims one. Returns the time that is left."""
    processes = sum([tenant.slices for tenant in tenants])
    if len(tenants) > 1:
        tenants.sort(key=lambda tenant: tenant.worked_ns / tenant.slices)
    for tenant in tenants:
        _grant(tenant, left_ns * tenant.slices / processes)
        left_ns, processes = left_ns - tenant.worked_ns, processes - tenant.slices
    return left_ns
