"""Tells of each trouble once, however long it lasts, and spaces out what must be repeated."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import WarningEvent
from fairslice.node.tenants.frontend import Frontend

REPEAT_EVICTION_S = 30.0


class Trouble(NamedTuple):
    owner: Owner | None  # None: it is the administrator's
    warning: WarningEvent
    patience_s: float = 0  # it is told once it has lasted this long
    quiet_s: float = 0  # and, should it end and come back, no sooner than this after that


class EventThrottle:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._since_s: dict[Hashable, float] = {}
        self._told: set[Hashable] = set()
        self._quiet_until_s: dict[Hashable, float] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether time alone may give it something to tell."""
        return bool(self._since_s or self._quiet_until_s)

    def follow(self, troubles: Mapping[Hashable, Trouble], now_s: float) -> None:
        """Takes all that go on now."""
        self._quiet_until_s = {key: end_s for key, end_s in self._quiet_until_s.items() if end_s > now_s}
        self._since_s = {key: self._since_s.get(key, now_s) for key in troubles}
        self._told &= troubles.keys()
        for key, trouble in troubles.items():
            is_due = key not in self._told and self.lasted_s(key, now_s) >= trouble.patience_s
            if is_due and self.tell(key, trouble, now_s):
                self._told.add(key)

    def lasted_s(self, key: Hashable, now_s: float) -> float:
        return now_s - self._since_s.get(key, now_s)

    def tell(self, key: Hashable, trouble: Trouble, now_s: float) -> bool:
        """False if it is too soon after the last with this key."""
        if key in self._quiet_until_s:
            return False
        self._quiet_until_s[key] = now_s + trouble.quiet_s
        self._frontend.warn(trouble.owner, trouble.warning)
        return True

    def evict(self, owner: Owner, cause: str, now_s: float) -> None:
        warning = WarningEvent("GPUEviction", f"evicting the pod: {cause}")
        if self.tell(owner, Trouble(owner, warning, quiet_s=REPEAT_EVICTION_S), now_s):
            self._frontend.evict(owner)
