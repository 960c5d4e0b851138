"""Rewrites docs/reference/metrics.md from the programs' tables."""

from collections.abc import Iterator
from typing import Any

from fairslice.controller import metrics as controller
from fairslice.controller.openstack import metrics as openstack
from fairslice.node.reporting import metric_tables as agent
from fairslice.service.exposition import Table
from hack.cluster.tools import CHECKOUT

PAGE = CHECKOUT / "docs/reference/metrics.md"
MARK = "<!-- All below is written by `python -m hack.generate.metrics_reference`. -->\n"

SECTIONS: dict[str, list[Table[Any]]] = {
    "Containers": [agent.CONTAINERS, agent.CONTAINER_TOTALS, agent.LIVE_CONTAINER_TOTALS],
    "GPUs": [agent.GPU_NAMES, agent.GPUS, agent.SKIPPED, agent.UNENFORCED],
    "Chargeback": [agent.BILLS, agent.LOAN_BILLS, controller.BILLS],
    "Pools": [controller.POOLS, controller.EVICTIONS],
    "The agent": [agent.AGENT_VERSIONS, agent.AGENT],
    "The controller": [controller.CONTROLLER, controller.REVIEWS],
    "OpenStack": [openstack.NAMESPACES, openstack.PARTS, openstack.MACHINES],
}


def _lines() -> Iterator[str]:
    for title, tables in SECTIONS.items():
        shared = [label for label in tables[0].labels if all(label in table.labels for table in tables)]
        yield f"\n## {title}\n"
        if shared:
            yield f"Each has the labels {_code(shared)}.\n"
        yield "| Metric | Type | Labels | Meaning |\n|---|---|---|---|"
        for table in tables:
            for row in table.rows:
                labels = [label for label in (*table.labels, row.by) if label and label not in shared]
                yield f"| `{table.prefix}{row.name}` | {row.kind} | {_code(labels)} | {row.meaning} |"


def _code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(_lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
