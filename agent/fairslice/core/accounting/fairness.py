"""How the time that containers lately received compares with their due."""

import math
from collections import defaultdict
from collections.abc import Mapping

from fairslice.core.accounting.meter import UsageAccount
from fairslice.core.units import SECOND

# The past fades with this time constant.
MEMORY_S = 30.0
# One that was due under 1% of that has had too few turns to judge by.
LEAST_ENTITLED_NS = 0.01 * MEMORY_S * SECOND


class Fairness:
    def __init__(self) -> None:
        self._times_ns: dict[UsageAccount, tuple[float, float]] = {}  # received and entitled

    def update(self, fresh_ns: Mapping[UsageAccount, tuple[int, int]], elapsed_s: float) -> None:
        """Takes the times received and entitled since the last call. An account left out has ended."""
        kept, before_ns = math.exp(-elapsed_s / MEMORY_S), self._times_ns
        self._times_ns = {}
        for account, (received_ns, entitled_ns) in fresh_ns.items():
            old_received_ns, old_entitled_ns = before_ns.get(account, (0, 0))
            self._times_ns[account] = (
                old_received_ns * kept + received_ns,
                old_entitled_ns * kept + entitled_ns,
            )

    def ratios(self) -> dict[UsageAccount, float]:
        """Received over entitled."""
        return {
            account: received_ns / entitled_ns
            for account, (received_ns, entitled_ns) in self._times_ns.items()
            if entitled_ns >= LEAST_ENTITLED_NS
        }

    def indexes(self) -> dict[str, float]:
        """Jain's index of those ratios, by GPU: 1 if they are equal, 1/n if one of n has everything."""
        by_gpu: dict[str, list[float]] = defaultdict(list)
        for account, ratio in self.ratios().items():
            by_gpu[account.gpu].append(ratio)
        return {
            gpu: sum(ratios) ** 2 / (len(ratios) * sum(ratio**2 for ratio in ratios))
            for gpu, ratios in by_gpu.items()
            if any(ratios)
        }
