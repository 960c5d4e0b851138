"""Lists of nodes and of pods, in the columns of Alibaba's 2023 GPU cluster trace.

The trace has no GPU memory, only thousandths of a GPU. So each card is given a thousand slices, and a pod
asks for its thousandths in slices, with the time share that goes with them.
"""

import re
from collections.abc import Collection
from pathlib import Path

from fairslice.core.errors import InputError, quoted
from fairslice.core.placement.model import WHOLE_MILLI, GpuCapacity, Node, Request
from fairslice.files.tables import TableRow, read_table

MAX_NODES = 100_000
MAX_PODS = 2_000_000
MAX_GPUS_PER_NODE = 64
MAX_MODELS = 256
MAX_AMOUNT = 10**9  # of cpu_milli and memory_mib


def read_nodes(path: Path) -> list[Node]:
    nodes: dict[str, Node] = {}
    models: set[str] = set()
    for row in read_table(path, ("sn", "cpu_milli", "memory_mib", "gpu"), ("model",), max_rows=MAX_NODES):
        name, model = row.cells.get("sn", ""), _model(row.text("model"))
        if not name or name in nodes:
            raise row.mistake("sn", "give each node a name of its own")
        models.add(model)
        if len(models) > MAX_MODELS:
            raise row.mistake("model", f"use at most {MAX_MODELS} different models")
        count = row.integer("gpu", 0, MAX_GPUS_PER_NODE)
        gpus = tuple(GpuCapacity(str(index), model, WHOLE_MILLI) for index in range(count))
        nodes[name] = Node(name, *_host_amounts(row), gpus)
    if not any(node.gpus for node in nodes.values()):
        raise InputError(f"{path}: gpu is 0 on every line: give at least one node a GPU")
    return list(nodes.values())


def read_pods(path: Path) -> list[Request]:
    columns = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
    pods = [read_request(row) for row in read_table(path, columns, ("gpu_spec",), max_rows=MAX_PODS)]
    if not any(pod.gpus for pod in pods):
        raise InputError(f"{path}: num_gpu is 0 on every line: give at least one pod a GPU")
    return pods


def unknown_models(nodes: Collection[Node], pods: Collection[Request]) -> list[str]:
    """Models that pods ask for and no node has, quoted. It may be meant, so it is not an error."""
    present = {gpu.model for node in nodes for gpu in node.gpus}
    return [quoted(model) for model in sorted({model for pod in pods for model in pod.models} - present)]


def gpu_milli(request: Request) -> int:
    return request.gpus * request.slices


def capacity_milli(nodes: Collection[Node]) -> int:
    return sum(len(node.gpus) for node in nodes) * WHOLE_MILLI


def read_request(row: TableRow) -> Request:
    gpus = row.integer("num_gpu", 0, MAX_GPUS_PER_NODE)
    if not gpus:
        if row.text("gpu_milli") and row.integer("gpu_milli", 0, WHOLE_MILLI):
            raise row.mistake("gpu_milli", "write 0, or set num_gpu to 1 or more")
        return Request(*_host_amounts(row), gpus=0)
    models = frozenset(filter(None, map(_model, re.split("[|,;]", row.text("gpu_spec")))))
    return Request(*_host_amounts(row), gpus, row.integer("gpu_milli", 1, WHOLE_MILLI), models=models)


def _host_amounts(row: TableRow) -> tuple[int, int]:
    cpu_milli, memory_mib = (
        row.integer(column, 0, MAX_AMOUNT) if column in row.columns else 0
        for column in ("cpu_milli", "memory_mib")
    )
    return cpu_milli, memory_mib


def _model(text: str) -> str:
    return " ".join(text.upper().split())
