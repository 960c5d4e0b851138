"""What the rest of the agent needs from wherever its tenants come from."""

from collections.abc import Callable, Mapping
from typing import Protocol

from fairslice.core.requests.pods import Pod
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import WarningEvent

Warn = Callable[[Owner | None, WarningEvent], None]


class Frontend(Protocol):
    async def run(self) -> None: ...

    def conditions(self) -> dict[str, bool]:
        """Whether each thing that it depends on works."""

    def on_offer_changed(self) -> None:
        """Slices have come, gone or changed health."""

    def owner_of(self, pid: int) -> Owner | None:
        """The container that a process is in."""

    def may_learn_owner(self, pid: int) -> bool:
        """Whether a process of no known container may turn out to be in one."""

    def warn(self, owner: Owner | None, warning: WarningEvent) -> None:
        """Tells the owner or, with none, the node's administrator."""

    def evict(self, owner: Owner) -> None: ...


class PodSource(Protocol):
    """The node's pods, by UID."""

    @property
    def synced(self) -> bool: ...
    @property
    def pods(self) -> Mapping[str, Pod]: ...
    async def run(self, on_change: Callable[[], None]) -> None: ...
    def warn(self, owner: Owner | None, warning: WarningEvent) -> None: ...
    def evict(self, owner: Owner) -> None: ...
