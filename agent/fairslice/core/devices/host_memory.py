"""What an administrator must know of a GPU that shares memory with its host."""

from fairslice.core.devices.gpus import Gpu
from fairslice.core.units import SLICE_BYTES, format_bytes


def host_memory_caution(card: Gpu) -> tuple[str, str] | None:
    """The risk and its fix, if the GPU has one."""
    if card.integrated:
        size = format_bytes(card.slice_count * SLICE_BYTES)
        return (
            f"GPU {card.index} has no memory of its own, and offers {size} of the host's, which the kubelet "
            "also promises to pods.",
            f"Add {size} to the kubelet's systemReserved. The key integratedMemoryFraction sets the size.",
        )
    if card.numa_node is not None:
        return (
            f"The memory of GPU {card.index} is NUMA node {card.numa_node}, so Linux can use it outside any "
            "quota. Free slices are withheld while it does.",
            "Run the driver in NVIDIA's CDMM mode, which keeps the GPU's memory from Linux.",
        )
    return None
