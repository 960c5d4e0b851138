"""The MIG instances that an administrator has made. Nothing here changes them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pynvml

from fairslice.core.devices.gpus import Instance

NO_INSTANCES = "MIG is on, and it has no GPU instance with just one compute instance"


def is_partitioned(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return False


def instances(card: Any, uuid: str) -> list[tuple[Any, Instance]]:
    """With their handles, which last only as long as the layout does.

    The compute instances of one GPU instance share its memory, so it cannot be promised to any of several.
    """
    found = list(_all(card, uuid))
    sharers = Counter(instance.gpu_instance for _, instance in found)
    return [(handle, instance) for handle, instance in found if sharers[instance.gpu_instance] == 1]


def _all(card: Any, uuid: str) -> Iterator[tuple[Any, Instance]]:
    most = pynvml.nvmlDeviceGetMaxMigDeviceCount(card)
    for number in range(most):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, number)
        except pynvml.NVMLError_NotFound:
            continue
        ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
        part = pynvml.nvmlDeviceGetAttributes(handle).gpuInstanceSliceCount / most
        yield handle, Instance(uuid, *ids, part)
