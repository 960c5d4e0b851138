"""The kubelet's own file of allocations. Its format is private, so it is used only to learn what no API
tells, and anything unexpected counts as no answer."""

import base64
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from fairslice._proto import deviceplugin_pb2 as pb

log = logging.getLogger(__name__)


class DeviceAssignment(NamedTuple):
    pod_uid: str
    container: str
    ids: tuple[str, ...]


class Checkpoint:
    def __init__(self, kubelet_root: Path, resource: str, mount_point: Path) -> None:
        self._path = kubelet_root / "device-plugins/kubelet_internal_checkpoint"
        self._resource, self._mount_point = resource, str(mount_point)
        self._stamp: object = None
        self._claims: dict[str, DeviceAssignment] | None = None
        self._decoded: dict[tuple[str, ...], dict[str, DeviceAssignment]] = {}

    def claims(self) -> dict[str, DeviceAssignment] | None:
        """By the name of the folder that the container has at `mount_point`. Its pod may be over."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        if (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._stamp:
            self._stamp = stamp
            try:
                self._claims = self._read()
            except (OSError, ValueError, LookupError, TypeError, AttributeError, DecodeError) as error:
                log.warning("cannot make sense of %s: %r", self._path, error)
                self._claims = None
        return self._claims

    def is_registered(self) -> bool:
        """Whether the kubelet still knows of the resource, as it does for five minutes after its plugin."""
        try:
            return self._resource in json.loads(self._path.read_bytes())["Data"]["RegisteredDevices"]
        except FileNotFoundError:
            return False
        except (OSError, ValueError, LookupError, TypeError):
            return True

    def _read(self) -> dict[str, DeviceAssignment]:
        """The file is written anew for each container, with the same entries for all the others."""
        before, self._decoded = self._decoded, {}
        for entry in json.loads(self._path.read_bytes())["Data"]["PodDeviceEntries"] or ():
            if entry["ResourceName"] == self._resource:
                key = entry["PodUID"], entry["ContainerName"], entry["AllocResp"]
                self._decoded[key] = before.get(key) or self._decode(entry)
        return {name: claim for claims in self._decoded.values() for name, claim in claims.items()}

    def _decode(self, entry: dict[str, Any]) -> dict[str, DeviceAssignment]:
        ids = tuple(str(each) for on_numa_node in entry["DeviceIDs"].values() for each in on_numa_node)
        reply = pb.ContainerAllocateResponse.FromString(base64.b64decode(entry["AllocResp"]))
        return {
            Path(mount.host_path).name: DeviceAssignment(entry["PodUID"], entry["ContainerName"], ids)
            for mount in reply.mounts
            if mount.container_path == self._mount_point
        }
