"""Small clusters and made-up traces."""

import random
from pathlib import Path

from fairslice.core.placement.model import WHOLE_PPM, GpuCapacity, Node, Placement, Request
from fairslice.core.placement.placer import POLICIES, Placer

GIB = 4  # slices


def node(name: str, *sizes_gib: int, model: str = "T4", cores: int = 64, host_gib: int = 256) -> Node:
    gpus = tuple(GpuCapacity(f"{name}{index}", model, size * GIB) for index, size in enumerate(sizes_gib))
    return Node(name, cores * 1000, host_gib * 1024, gpus)


def pod(gib: int, gpus: int = 1, time: float | None = None, cores: int = 0, **others) -> Request:
    return Request(cores * 1000, gpus=gpus, slices=gib * GIB, time_ppm=_ppm(time))._replace(**others)


def _ppm(time: float | None) -> int | None:
    return None if time is None else round(time * WHOLE_PPM)


def placer_of(*nodes: Node, policy: str = "pack", seen: tuple[Request, ...] = ()) -> Placer:
    placer = Placer(POLICIES[policy]())
    for each in nodes:
        placer.cluster.set_node(each)
    for request in seen:
        placer.observe(request)
    return placer


def hold(placer: Placer, gpu: str, request: Request) -> object:
    """Reserve on a GPU of a node whose name is one letter. Returns the reservation's key."""
    key = object()
    placer.cluster.reserve(key, Placement(request, gpu[0], (gpu,)))
    return key


def chosen(placer: Placer, request: Request, now_ns: int = 0) -> tuple[str, ...] | None:
    placement = placer.rank(request, now_ns).best()
    return placement and placement.gpus


def write_trace(folder: Path, node_count: int = 12) -> tuple[Path, Path]:
    rng = random.Random(1)
    kinds = ["96000,393216,8,BIG", "32000,131072,2,SMALL"]
    nodes = ["sn,cpu_milli,memory_mib,gpu,model", *(f"n{n},{kinds[n % 2]}" for n in range(node_count))]
    shapes = {
        "4000,8192,1,300,": 6,
        "6000,8192,1,700,": 6,
        "3000,4096,1,450,SMALL": 2,
        "12000,32768,1,1000,": 5,
    }
    shapes |= {"40000,131072,4,1000,": 1, "8000,16384,0,0,": 2}
    drawn = rng.choices(list(shapes), list(shapes.values()), k=60)
    pods = [
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec",
        *(f"p{n},{s}" for n, s in enumerate(drawn)),
    ]
    paths = folder / "nodes.csv", folder / "pods.csv"
    for path, lines in zip(paths, (nodes, pods), strict=True):
        path.write_text("\n".join(lines) + "\n")
    return paths
