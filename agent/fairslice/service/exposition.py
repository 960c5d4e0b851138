"""Metrics as tables. A scrape reads them, and so does the reference in docs/reference/metrics.md."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fairslice.core.tenants.usage import Histogram
from fairslice.core.units import SECOND

S = TypeVar("S")


@dataclass(frozen=True)
class Row(Generic[S]):
    """One family. `read` gives a number, or None for no series; with `by`, a map from that label's values."""

    name: str
    meaning: str
    read: Callable[[S], float | Histogram | Mapping[Any, float] | None]
    by: str | None = None
    bounds_ns: Sequence[int] = ()  # of a histogram

    @property
    def kind(self) -> str:
        return "histogram" if self.bounds_ns else "counter" if self.name.endswith("_total") else "gauge"


@dataclass(frozen=True)
class Table(Generic[S]):
    """The families that describe one kind of subject."""

    prefix: str
    labels: Sequence[str]
    rows: Sequence[Row[S]]

    def collect(self, subjects: Mapping[Any, S]) -> Iterator[Metric]:
        """`subjects` is by the tuple of the labels' values."""
        labelled = [(dict(zip(self.labels, key, strict=True)), each) for key, each in subjects.items()]
        for row in self.rows:
            name = self.prefix + row.name
            family = Metric(name.removesuffix("_total"), row.meaning, row.kind)
            for labels, subject in labelled:
                value = row.read(subject)
                if isinstance(value, int | float):
                    family.add_sample(name, labels, value)
                elif isinstance(value, Histogram):
                    _add_histogram(family, labels, value, row.bounds_ns)
                elif value:
                    for key, number in value.items():
                        family.add_sample(name, labels | {str(row.by): str(key)}, number)
            yield family


def _add_histogram(
    family: Metric, labels: dict[str, str], value: Histogram, bounds_ns: Sequence[int]
) -> None:
    bounds = [*(floatToGoString(bound_ns / SECOND) for bound_ns in bounds_ns), "+Inf"]  # type: ignore[no-untyped-call]
    for bound, count in zip(bounds, accumulate(value.counts or [0] * len(bounds)), strict=True):
        family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, count)
    family.add_sample(f"{family.name}_count", labels, sum(value.counts))
    family.add_sample(f"{family.name}_sum", labels, value.sum_ns / SECOND)


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


def render(collector: Collector) -> bytes:
    """Prometheus's text format. The client library's writer escapes a container's labels anew for each
    of its series, which is most of a full node's scrape."""
    families = list(collector.collect())  # kept, so that no id below is used again
    lines, texts = list[str](), dict[int, str]()
    for family in families:
        name = family.name + "_total" * (family.type == "counter")
        lines += f"# HELP {name} {family.documentation}\n", f"# TYPE {name} {family.type}\n"
        for sample in family.samples:
            if (labels := texts.get(id(sample.labels))) is None:
                pairs = [f'{key}="{_escaped(value)}"' for key, value in sample.labels.items()]
                labels = texts[id(sample.labels)] = "{" + ",".join(pairs) + "}" if pairs else ""
            lines.append(f"{sample.name}{labels} {float(sample.value)}\n")
    return "".join(lines).encode(errors="replace")
