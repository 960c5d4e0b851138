"""The node's GPUs as the devices of a ResourceSlice."""

from collections.abc import Collection, Mapping

from fairslice.core.devices.gpus import Gpu
from fairslice.core.requests.request import MAX_GPUS_PER_CONTAINER
from fairslice.core.requests.selectors import Json
from fairslice.core.units import MIB, SLICE_BYTES

MEMORY, TIME = "memory", "time"
WHOLE_TIME = 1000  # a capacity's range is in whole numbers
_LONGEST_VALUE = 64


def device_name(uuid: str) -> str:
    """Unlike an index, it means the same GPU after a reboot."""
    return uuid.lower()


def memory_text(slices: int) -> str:
    return f"{slices * SLICE_BYTES // MIB}Mi"


def offer(cards: Collection[Gpu], withheld_slices: Mapping[str, int], padded: bool) -> list[Json]:
    """A GPU that is out of service is left out, which stops new claims and harms no running pod.

    For the nth device of a request, the scheduler of Kubernetes 1.34 also checks the room of the slice's nth
    device. So there the slice is `padded` at its start, with devices that the DeviceClass never selects.
    """
    sizes = [(card, card.slice_count - withheld_slices.get(card.uuid, 0)) for card in cards if not card.fault]
    devices = [_device(device_name(card.uuid), size, _attributes(card)) for card, size in sizes if size > 0]
    if not (padded and devices):
        return devices
    largest = max(size for _, size in sizes)
    return [*(_device(f"padding-{n}", largest, {}) for n in range(MAX_GPUS_PER_CONTAINER)), *devices]


def _device(name: str, slices: int, attributes: Json) -> Json:
    whole, step = memory_text(slices), memory_text(1)
    # The API server wants the least amount and one step more to fit.
    sizes = {"validRange": {"min": step, "step": step}} if slices > 1 else {"validValues": [step]}
    times = {"validRange": {"min": "0", "step": "1"}}
    return {
        "name": name,
        "allowMultipleAllocations": True,
        "attributes": attributes,
        "capacity": {
            MEMORY: {"value": whole, "requestPolicy": {"default": whole, **sizes}},
            TIME: {"value": str(WHOLE_TIME), "requestPolicy": {"default": "0", **times}},
        },
    }


def _attributes(card: Gpu) -> Json:
    """What a GPU lacks is left out, so that `matchAttribute` never takes two unlinked ones for linked."""
    values: dict[str, str | int | None] = {
        "uuid": card.uuid,
        "model": card.model,
        "index": card.index,
        "nvlinkGroup": card.links.nvlink_group,
        "pcieGroup": card.links.pcie_group,
        "nvlinkDomain": card.links.nvlink_domain,
        "resource.kubernetes.io/numaNode": card.links.numa_node,
    }
    return {
        key: {"int": value} if isinstance(value, int) else {"string": value[:_LONGEST_VALUE]}
        for key, value in values.items()
        if value is not None
    }
