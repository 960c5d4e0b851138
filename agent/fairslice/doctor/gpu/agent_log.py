"""What the log of the doctor's own agent says of its arbiter, without which no finding about time is true."""

from collections.abc import Sequence

from fairslice.doctor.report import LOG, Finding, Verdict
from fairslice.node.tenants.arbiter_supervisor import ENDED

MOST_LINES = 40
_ERROR = " ERROR arbiter: "


def judge(lines: Sequence[str], check: str) -> Finding | None:
    """`lines` are those that were written during the check. Only the first death is shown."""
    if deaths := [number for number, line in enumerate(lines) if ENDED in line]:
        what, shown = f"died ({len(deaths)} times)", lines[: deaths[0] + 1][-MOST_LINES:]
    elif errors := [number for number, line in enumerate(lines) if _ERROR in line]:
        what, shown = "logged an error", lines[errors[0] :][:MOST_LINES]
    else:
        return None
    return Finding(
        "arbiter",
        Verdict.FAIL,
        f"The arbiter {what} during the check `{check}`, so tenants may have run without turns.",
        {LOG: list(shown)},
        fix="Report this as a bug in fairslice, with the log below.",
    )
