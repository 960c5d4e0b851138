"""How much of the arbiter's own time one tenant may take.

Time, and not a count of messages: what a message costs grows with its tenant's processes.
"""

from dataclasses import dataclass

from fairslice.core.units import MS

PART_OF_A_CORE = 0.25
BURST_NS = 50 * MS


@dataclass
class CpuBudget:
    _repaid_ns: int = 0

    def spend(self, cost_ns: int, now_ns: int) -> int:
        """Returns the time from which the tenant may be served again, which is usually in the past."""
        self._repaid_ns = max(self._repaid_ns, now_ns) + round(cost_ns / PART_OF_A_CORE)
        return self._repaid_ns - round(BURST_NS / PART_OF_A_CORE)
