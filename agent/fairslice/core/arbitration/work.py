"""Whose work ran on a GPU in a span of time.

Each process times its own work. That is exact while it has the GPU to itself, and an estimate in company.
So the arbiter takes the figures as claims, and grants no more than the span holds.
"""

from collections.abc import Sequence

from fairslice.core.arbitration.lag import by_gpu
from fairslice.core.arbitration.protocol import POLL_NS
from fairslice.core.arbitration.tenant_state import Member
from fairslice.core.units import MS

# In company a kernel may have waited for most of its age, so it is claimed as it ends. The claim is then
# granted in the spans that follow, up to this much.
LONGEST_CLAIM_NS = 250 * MS
# The driver gives each process with work a slice of about this length. A switch takes this part of one.
SLICE_NS, SWITCH = 2 * MS, 0.0125
# A tenant that was seen to run a kernel for longer than a slice is taken to, for this much of its time alone.
LONG_FOR_NS = 60 * MS
LONGEST_ROUNDS = 4  # of slices, that a short kernel may wait for


def measure(busy: Sequence[Member], elapsed_ns: int) -> None:
    """Sets `worked_ns`, `others_ns` and `company` of each."""
    for member in busy:
        member.read_progress(elapsed_ns)
        member.worked_ns = float(max(0, elapsed_ns - member.gap_ns))
        member.others_ns, member.company = 0.0, False
    rivals = by_gpu(busy).values()
    for there in rivals:
        if len(there) == 1:
            _grant(there[0], there[0].unbilled_ns + there[0].running_ns)
        elif all(member.concurrent for member in there):
            slowdown = max(1, sum([member.size for member in there]))
            for member in there:
                _grant(member, member.unbilled_ns + member.running_ns / slowdown)
        else:
            _divide(there, elapsed_ns)
    for there in rivals:
        if len(there) > 1:
            all_ns = sum([member.worked_ns for member in there])
            for member in there:
                member.company, member.others_ns = True, max(member.others_ns, all_ns - member.worked_ns)
    for member in busy:
        most_ns = LONGEST_CLAIM_NS if member.company else POLL_NS
        member.unbilled_ns = max(min(member.unbilled_ns - member.worked_ns, most_ns), -member.running_ns)
        if not member.company:
            is_long = min(member.running_ns, member.alone_for_ns + elapsed_ns) > SLICE_NS
            member.long_for_ns = LONG_FOR_NS if is_long else member.long_for_ns - elapsed_ns


def _grant(member: Member, most_ns: float) -> None:
    if most_ns < member.worked_ns:
        member.worked_ns = max(0.0, most_ns)


def _divide(there: Sequence[Member], elapsed_ns: int) -> None:
    """Short kernels are taken at their estimates. Long ones are seldom timed alone, nor are those of a dense
    tenant with several processes, so their tenants divide what is left, for as long as they have work."""
    slices, estimated, rest = sum([member.slices for member in there]), [], []
    for member in there:
        is_long = member.long_for_ns > 0 or member.running_ns > LONGEST_ROUNDS * slices * SLICE_NS
        if member.density.sparse and is_long:
            _grant(member, min(member.unbilled_ns, POLL_NS + elapsed_ns) + member.running_ns)
        elif is_long or (member.slices > 1 and not member.density.sparse):
            _grant(member, elapsed_ns * member.density.busy_part)
        else:
            _grant(member, member.unbilled_ns)
            estimated.append(member)
            continue
        rest.append(member)
    # Whatever the others claim, they had no slice of the dense ones'.
    taken = sum([member.slices for member in rest if not member.density.sparse])
    for member in estimated:
        _grant(member, elapsed_ns * member.slices / (member.slices + taken))
    _fill(rest, _fill(estimated, elapsed_ns) / (1 + slices * SWITCH))
    for member in rest:
        if not member.density.sparse:
            member.unbilled_ns = member.worked_ns


def _fill(members: list[Member], left_ns: float) -> float:
    """Gives each process an even part, as far as it claims one. Returns the time that is left."""
    processes = sum([member.slices for member in members])
    if len(members) > 1:
        members.sort(key=lambda member: member.worked_ns / member.slices)
    for member in members:
        _grant(member, left_ns * member.slices / processes)
        left_ns, processes = left_ns - member.worked_ns, processes - member.slices
    return left_ns
