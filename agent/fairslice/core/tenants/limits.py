"""A tenant's limits as the interposer reads them; `limits.c` is the other end."""

import re
from pathlib import Path
from typing import NamedTuple

from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Tenant

_HEADER = "fairslice-limits 1"
_NO_QUOTA_BYTES = 10**17


class Limits(NamedTuple):
    time_limit: float
    grants: tuple[Grant, ...]

    @classmethod
    def parse(cls, text: str) -> "Limits | None":
        """None unless the text is whole and holds a tenant to something."""
        ppm = re.search(r"^time-limit-ppm ([0-9]{1,7})$", text, re.MULTILINE)
        quotas = {
            gpu: int(size) for gpu, size in re.findall(r"^gpu (\S+) ([0-9]{1,17})$", text, re.MULTILINE)
        }
        if not (text.startswith(_HEADER + "\n") and text.endswith("\nend\n") and ppm and quotas):
            return None
        return cls(min(1.0, int(ppm[1]) / 1_000_000), tuple(map(Grant._make, quotas.items())))


def limits_text(tenant: Tenant, mps_pipes: Path | None) -> str:
    share, limit, quotas_bytes = tenant.share.guarantee, tenant.share.limit, tenant.quota_bytes
    if tenant.enforcement != "enforce":
        share, limit, quotas_bytes = 1, 1, dict.fromkeys(quotas_bytes, _NO_QUOTA_BYTES)
    lines = [_HEADER, f"time-limit-ppm {max(1, round(limit * 1_000_000))}"]
    lines.append(f"time-share-ppm {round(share * 1_000_000)}")
    lines += [f"gpu {gpu} {quota_bytes}" for gpu, quota_bytes in quotas_bytes.items()]
    if mps_pipes:
        lines.append(f"mps {tenant.ceiling_percent} {mps_pipes}")
    return "\n".join([*lines, "end\n"])
