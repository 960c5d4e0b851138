"""Which Nova instance or Ironic node a Node is, and how many GPUs that should have."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from fairslice.core.reports.node_reports import NodeReport, OpenStackMachine
from fairslice.core.requests.selectors import Json

_UUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_GPU_RESOURCE = re.compile(r"resources[\w-]*:[PV]GPU")  # in any request group
_NVIDIA = "10de"


def instance_id(provider_id: str, from_config_drive: str) -> str | None:
    """A providerID is `openstack:///UUID` or `openstack://REGION/UUID`."""
    match = re.fullmatch(f"openstack://[^/]*/({_UUID})", provider_id.lower())
    match = match or re.fullmatch(f"({_UUID})", from_config_drive.lower())
    return match[1] if match else None


def describe(server: Json | None, ironic_node: Json | None, gpu_aliases: Collection[str]) -> OpenStackMachine:
    """From Nova's and Ironic's records, of which there may be either or both."""
    server, node = server or {}, ironic_node or {}
    flavor, accelerators = server.get("flavor", {}), (node.get("properties") or {}).get("accelerators") or ()
    inspected = sum(each.get("vendor_id") == _NVIDIA for each in accelerators)
    # `hostId` needs no special right, but is the same for all the bare metal behind one compute service.
    host = node.get("uuid") or server.get("OS-EXT-SRV-ATTR:hypervisor_hostname") or server.get("hostId")
    return OpenStackMachine(
        instance=server.get("id"),
        ironic_node=node.get("uuid"),
        flavor=flavor.get("original_name") or node.get("resource_class"),
        zone=server.get("OS-EXT-AZ:availability_zone") or None,
        host=host or None,
        promised_gpus=max(inspected, _promised_gpus(flavor.get("extra_specs", {}), gpu_aliases)),
    )


def _promised_gpus(extra_specs: Mapping[str, str], gpu_aliases: Collection[str]) -> int:
    """A flavor may ask for the same cards in both ways, so the two are not added."""
    by_class = sum(_count(text) for key, text in extra_specs.items() if _GPU_RESOURCE.fullmatch(key))
    by_alias = 0
    for entry in extra_specs.get("pci_passthrough:alias", "").split(","):
        alias, _, count = entry.strip().lower().partition(":")
        if any(fnmatchcase(alias, pattern.lower()) for pattern in gpu_aliases):
            by_alias += _count(count)
    return max(by_class, by_alias)


def _count(text: str) -> int:
    return int(text) if re.fullmatch("[0-9]{1,4}", text.strip()) else 0


def missing_gpus(machine: OpenStackMachine, report: NodeReport) -> int:
    """NVML shows a card that the agent skips, or that is out of service. MIG instances share an index."""
    return max(
        0, machine.promised_gpus - len({g.index for g in report.gpus} | {g.index for g in report.skipped})
    )
