"""A tenant's limits as the interposer reads them; `limits.c` is the other end."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, get_args

from fairslice.core.requests.memory import MemoryRequest
from fairslice.core.tenants.elasticity import RIGID, Allowance, Elasticity, Phase, Rehearsal
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Tenant

_HEADER = "fairslice-limits 1"
_NO_QUOTA_BYTES = 10**17


class Limits(NamedTuple):
    time_limit: float
    grants: tuple[Grant, ...]  # what it was admitted with
    elasticity: Elasticity = RIGID  # enough to keep its growth and its loan

    @classmethod
    def parse(cls, text: str) -> "Limits | None":
        """None unless the text is whole and holds a tenant to something."""
        ppm = re.search(r"^time-limit-ppm ([0-9]{1,7})$", text, re.MULTILINE)
        quotas, admitted = (
            {
                gpu: int(size)
                for gpu, size in re.findall(rf"^{key} (\S+) ([0-9]{{1,17}})$", text, re.MULTILINE)
            }
            for key in ("gpu", "admitted")
        )
        if not (text.startswith(_HEADER + "\n") and text.endswith("\nend\n") and ppm and quotas):
            return None
        elasticity = _parse_elasticity(text, quotas) if admitted else RIGID
        return cls(
            min(1.0, int(ppm[1]) / 1_000_000),
            tuple(map(Grant._make, (admitted or quotas).items())),
            elasticity,
        )


def _parse_elasticity(text: str, quotas: Mapping[str, int]) -> Elasticity:
    numbers = {key: int(value) for key, value in re.findall(r"^([a-z]+) ([0-9]{1,17})$", text, re.MULTILINE)}
    resized_bytes, ceiling_bytes = numbers.get("resized", 0), numbers.get("ceiling", 0)
    phase: Phase = (
        "awake" if not numbers.get("suspended") else "suspending" if any(quotas.values()) else "suspended"
    )
    return Elasticity(
        MemoryRequest(resized_bytes, ceiling_bytes),
        consents=bool(ceiling_bytes),
        resized_bytes=resized_bytes,
        allowances=tuple(Allowance(gpu, size, size, phase) for gpu, size in quotas.items()),
        revision=numbers.get("revision", 0) + 1,
    )


def limits_text(tenant: Tenant, mps_pipes: Path | None) -> str:
    share, limit = tenant.share.guarantee, tenant.share.limit
    if tenant.enforcement != "enforce":
        share, limit, memory = 1, 1, [f"gpu {gpu} {_NO_QUOTA_BYTES}" for gpu in tenant.quota_bytes]
    elif tenant.elasticity.revision:
        memory = list(_elastic_lines(tenant))
    else:
        memory = [f"gpu {gpu} {quota_bytes}" for gpu, quota_bytes in tenant.quota_bytes.items()]
    lines = [_HEADER, f"time-limit-ppm {max(1, round(limit * 1_000_000))}"]
    lines += [f"time-share-ppm {round(share * 1_000_000)}", *memory]
    if tenant.elasticity.revision:
        lines.append(f"revision {tenant.elasticity.revision}")
    if mps_pipes:
        lines.append(f"mps {tenant.ceiling_percent} {mps_pipes}")
    return "\n".join([*lines, "end\n"])


def _elastic_lines(tenant: Tenant) -> Iterator[str]:
    """An interposer of version 1 reads the `gpu` lines alone. No other may begin with `gpu` or `mps`."""
    own = tenant.elasticity
    for gpu, admitted_bytes in sorted(tenant.granted_bytes):
        guarantee_bytes = max(own.shrinking_to_bytes or tenant.quota_bytes[gpu], admitted_bytes)
        allowance = own.allowance_on(gpu)
        size_bytes = (
            guarantee_bytes if not allowance else 0 if own.phase == "suspended" else allowance.size_bytes
        )
        yield from (
            f"gpu {gpu} {size_bytes}",
            f"guarantee {guarantee_bytes}",
            f"admitted {gpu} {admitted_bytes}",
        )
    yield f"resized {own.resized_bytes}"
    yield "waits-ms " + " ".join(str(round(each * 1000)) for each in own.waits_s)
    if own.consents:
        yield f"ceiling {own.ceiling_bytes}"
        yield f"shown {own.ceiling_bytes * own.request.shows_limit}"
        yield f"suspended {int(own.phase in ('suspending', 'suspended'))}"
        yield f"rehearsal {get_args(Rehearsal).index(own.rehearsal)}"
