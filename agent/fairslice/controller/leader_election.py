"""Which replica decides.

The scheduler beside us holds the only election, and we lead while it does. With one Lease for the two, the
extender that is asked is always the one whose pools have decided.
"""

import logging
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from fairslice.core.requests.request import SCHEDULER
from fairslice.kube.api import Api, Object
from fairslice.kube.informer import Informer

log = logging.getLogger(__name__)

# A scheduler that cannot renew its Lease for this long exits, and 5 s later another may take over.
RENEW_DEADLINE_S = 10.0


class _Lease(NamedTuple):
    holder: str  # HOSTNAME_UUID
    renewed: str
    transitions: int
    uid: str


def _read(item: Object) -> _Lease:
    spec = item.get("spec", {})
    holder, renewed = spec.get("holderIdentity", ""), spec.get("renewTime", "")
    return _Lease(holder, renewed, spec.get("leaseTransitions", 0), item["metadata"]["uid"])


class LeaderElection:
    """`on_start` is called whenever another replica may have decided since we last did."""

    def __init__(self, namespace: str, on_start: Callable[[], None]) -> None:
        path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._informer = Informer(path, _read, self._changed, fieldSelector=f"metadata.name={SCHEDULER}")
        self.namespace, self.lease_uid = namespace, ""
        self._on_start = on_start
        self._until_s = 0.0

    @property
    def leads(self) -> bool:
        return time.monotonic() < self._until_s

    async def run(self, api: Api) -> None:
        await self._informer.run(api)

    def _changed(self, old: _Lease | None, new: _Lease | None) -> None:
        # Only a renewal that we see happen counts: a listed one may be of any age, and clocks differ.
        if not (new and self._informer.synced and new.holder.rpartition("_")[0] == socket.gethostname()):
            self._until_s = 0
            return
        if not (self.leads and old and old.transitions == new.transitions):
            log.info("this replica leads")
            self._on_start()
        self._until_s, self.lease_uid = time.monotonic() + RENEW_DEADLINE_S, new.uid
