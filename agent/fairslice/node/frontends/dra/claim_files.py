"""A CDI file for each prepared claim. The runtime reads it at each start of a container, with no word to us.

It is also the second record of which folder is whose.
"""

import json
import logging
from collections.abc import Collection
from pathlib import Path

from fairslice.core.devices.injection import NO_DEVICES, PRELOAD_PATH, VISIBLE_DEVICES
from fairslice.core.errors import InputError
from fairslice.core.tenants.edits import ContainerEdits
from fairslice.core.tenants.tenant import ClaimPart, Tenant
from fairslice.files.host_files import HostFiles
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.disk import replace_file
from fairslice.node.state.store import CONTAINER_FOLDER, Store
from fairslice.node.tenants import cdi, injection

log = logging.getLogger(__name__)

_PREFIX = "fairslice.io-claim_"


def cdi_names(part: ClaimPart, gpu_count: int) -> list[str]:
    """One for each GPU, though the first brings all that the tenant needs.

    The kubelet keeps every name that it was ever told, so no release may change them. It also reports a
    device's health under its name, and the API server refuses a pod's whole status if two are alike.
    """
    first = f"{cdi.CLAIM_KIND}={part.claim_uid}-{part.number}"
    return [first, *(f"{first}.{number}" for number in range(1, gpu_count))]


class ClaimFiles:
    """Claims are by UID."""

    def __init__(self, inventory: Inventory, store: Store, config: AgentConfig) -> None:
        self._inventory, self._store = inventory, store
        host = config.host_root and HostFiles(config.host_root)
        self._folder = host.path(config.cdi_dir) if host else config.cdi_dir

    def claims(self) -> set[str]:
        return {path.stem.removeprefix(_PREFIX) for path in self._folder.glob(f"{_PREFIX}*.json")}

    def basis(self) -> object:
        """When this changes, the files must be written again."""
        inventory = self._inventory
        minors = {uuid: card.minor for uuid, card in inventory.cards.items()}
        return inventory.driver.files, inventory.driver.finder.on_host, inventory.injection.way, minors

    def tenant_names(self, uid: str) -> dict[int, str]:
        """By the number of the part."""
        try:
            return {
                int(device["name"].rpartition("-")[2]): Path(mount["hostPath"]).name
                for device in json.loads(self._path(uid).read_bytes())["devices"]
                for mount in device["containerEdits"]["mounts"]
                if mount["containerPath"] == str(CONTAINER_FOLDER)
            }
        except (OSError, ValueError, LookupError, TypeError) as error:
            log.warning("cannot make sense of %s: %r", self._path(uid), error)
            return {}

    def write(self, uid: str, tenants: Collection[Tenant]) -> None:
        is_proved = self._inventory.injection.way == "own-cdi"
        hook, devices = self._store.state_dir / cdi.HOOK if is_proved else None, {}
        for tenant in tenants:
            assert tenant.claim
            first, *others = cdi_names(tenant.claim, len(tenant.quota_bytes))
            devices[first] = self._edits(tenant, is_proved), hook
            devices |= dict.fromkeys(others, (ContainerEdits({VISIBLE_DEVICES: NO_DEVICES}), None))
        content = cdi.claim_specification(devices)
        try:
            self._folder.mkdir(exist_ok=True)
            replace_file(self._path(uid), content, 0o600)  # whoever knows a tenant's name can speak for it
        except OSError as error:
            raise InputError(f"its CDI file cannot be written to {self._folder}: {error.strerror}") from None

    def remove(self, uid: str) -> None:
        try:
            self._path(uid).unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot remove %s: %s", self._path(uid), error.strerror)

    def _path(self, uid: str) -> Path:
        return self._folder / f"{_PREFIX}{uid}.json"

    def _edits(self, tenant: Tenant, has_hook: bool) -> ContainerEdits:
        driver, cards = self._inventory.driver, self._inventory.cards
        if not driver.files or driver.released or not tenant.quota_bytes.keys() <= cards.keys():
            raise InputError("the driver is not running, or has lost the claim's GPU")
        edits = injection.interposer_edits(self._store.folder(tenant.name))
        if has_hook:  # under CDI this mount would replace a tracer's, where the hook must find both
            edits.mounts = [each for each in edits.mounts if each.container_path != Path(PRELOAD_PATH)]
        edits += injection.driver_edits(driver.files, driver.finder.on_host)
        edits += injection.device_edits(
            driver.files, driver.finder.on_host, [cards[g] for g in tenant.quota_bytes]
        )
        if pipes := self._store.mps_pipes(tenant):
            injection.add_mps(edits, tenant, pipes)
        return edits
