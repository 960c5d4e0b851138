"""A turn covers all of a tenant's GPUs, but it is billed on each only for the work that it did there."""

from collections.abc import Sequence
from dataclasses import replace

from fairslice.core.arbitration.work import LONGEST_CLAIM_NS
from fairslice.core.tenants.usage import Usage


class GpuSplit:
    def __init__(self, gpu_count: int) -> None:
        self._unbilled_ns = [0.0] * gpu_count

    def note(self, worked_ns: Sequence[float]) -> None:
        """What one of its processes has finished on each GPU."""
        self._unbilled_ns = [a + b for a, b in zip(self._unbilled_ns, worked_ns, strict=False)]

    def apply(self, usages: Sequence[Usage]) -> list[Usage]:
        """Each of `usages` has the time in which the tenant worked on any GPU."""
        split = []
        for gpu, usage in enumerate(usages):
            gpu_ns = round(max(0, min(usage.gpu_ns, self._unbilled_ns[gpu] + usage.running_ns)))
            self._unbilled_ns[gpu] = min(
                max(self._unbilled_ns[gpu] - gpu_ns, -usage.running_ns), LONGEST_CLAIM_NS
            )
            part = gpu_ns / usage.gpu_ns if usage.gpu_ns else 1
            split.append(replace(usage, gpu_ns=gpu_ns, entitled_ns=round(usage.entitled_ns * part)))
        return split
