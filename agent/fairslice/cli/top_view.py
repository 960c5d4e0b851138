"""How an overview looks. Only `Text` is given to rich, so no name is ever read as markup."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from fairslice.cli.terminal import printable
from fairslice.core.explain.running import HINDERED
from fairslice.core.reports.overview import ContainerLine, GpuLine, Line, Overview, PoolLine
from fairslice.core.reports.pod_reports import ElasticMemory
from fairslice.core.units import GIB, format_bytes, format_duration

# For each kind of cell: its letter, the same in ASCII, and its colour.
_USED, _BORROWED, _UNUSED, _FREE = ("█", "#", "green"), ("▓", "+", "cyan"), ("░", "-", ""), ("·", ".", "dim")
_IDLE, _TROUBLE = "bold yellow", "bold red"

WIDEST_BAR, NARROWEST_BAR = 20, 6
NARROWEST_NAME = 16
NOTES_WIDTH = 12  # kept free for them


class _Gauge(NamedTuple):
    used: float
    reserved: float
    whole: float
    figures: str


class _Row(NamedTuple):
    name: Text
    gauges: Sequence[_Gauge | str] = ("", "")  # text in place of a gauge is a heading
    waiting: str = ""
    notes: Sequence[tuple[str, str]] = ()  # each with its style
    is_idle: bool = False


def render(found: Overview, width: int | None, ascii_only: bool, height: int | None = None) -> Text:
    """With no `width`, nothing is shortened."""
    rows = [*_pool_rows(found), *_gpu_rows(found)]
    head = [_title(found), *(_text(note, "yellow") for note in found.notes), Text()]
    body = _lay_out(rows, width, ascii_only)
    keys = zip((_USED, _BORROWED, _UNUSED), ("used", "borrowed", "reserved but unused"), strict=True)
    legend = Text("  ").join(
        Text.assemble((kind[ascii_only], kind[2]), (f" {word}", "dim")) for kind, word in keys
    )
    foot = [Text(), legend] if rows else []
    if height and (over := len(head + body + foot) - height) > 0:
        body = [*body[: -over - 1], _text(f"{over + 1} more lines: use --node, -n or --once", "yellow")]
    lines = [*head, *body, *foot]
    for line in lines:
        line.truncate(width or line.cell_len, overflow="crop")
    return Text("\n").join(lines)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _holds_idly(line: ContainerLine) -> bool:
    return bool(line.idle_since) and not (line.memory and line.memory.suspended_bytes)


def _title(found: Overview) -> Text:
    containers = {(c.namespace, c.pod, c.container, c.node): c for c in found.containers}
    parts = [
        _count(len(containers), "container") + (f" in namespace {found.namespace}" if found.namespace else "")
    ]
    if found.gpus:
        parts.insert(
            0, f"{_count(len(found.gpus), 'GPU')} on {_count(len({g.node for g in found.gpus}), 'node')}"
        )
        if found.namespace:
            parts[-1] += " (-A shows all)"
    title = _text(", ".join(parts), "bold")
    if idle_bytes := sum(each.reserved_bytes for each in found.containers if _holds_idly(each)):
        idle = sum(map(_holds_idly, containers.values()))
        title.append(f"  {idle} idle, holding {format_bytes(idle_bytes)}", _IDLE)
    return title


def _pool_rows(found: Overview) -> Iterator[_Row]:
    if not found.pools:
        return
    whole = max(len(found.gpus), *(max(pool.guarantee, pool.in_use) for pool in found.pools))
    yield _Row(Text("POOL", "bold"), ("GPUS held/guaranteed", "GPUS busy/held"), "WAITING")
    yield from (_pool_row(pool, whole) for pool in found.pools)
    yield _Row(Text())


def _pool_row(pool: PoolLine, whole: float) -> _Row:
    gauges = (
        _Gauge(used, reserved, whole, f"{round(used, 2):g}/{round(reserved, 2):g}")
        for used, reserved in ((pool.in_use, pool.guarantee), (pool.measured, pool.in_use))
    )
    notes = [] if pool.maximum is None else [(f"maximum {pool.maximum:g}", "dim")]
    return _Row(_text(pool.name), [*gauges], _count(pool.waiting, "pod"), notes)


def _gpu_rows(found: Overview) -> Iterator[_Row]:
    gpus = {(gpu.node, gpu.index, gpu.uuid): gpu for gpu in found.gpus}
    containers: dict[tuple[str, int, str], list[ContainerLine]] = defaultdict(list)
    for each in found.containers:
        containers[each.node, each.index, each.uuid].append(each)
    if gpus or containers:
        yield _Row(Text("GPU, CONTAINER", "bold"), ("MEMORY used/reserved", "TIME got/share"), "WAITING")
    for key in sorted(gpus.keys() | containers.keys()):
        name = _text(f"{key[0]} GPU {key[1]}", "bold")
        if gpu := gpus.get(key):
            yield _Row(name, _gauges(gpu), f"{gpu.waiting:.1f}", [*_gpu_notes(gpu, found.at)])
        else:
            yield _Row(name, notes=[(containers[key][0].model, "dim")])
        for each in containers[key]:
            words = [each.pod] if not each.namespace else [each.namespace, each.pod, each.container]
            name = _text("  " + "/".join(words[bool(found.namespace) :]), _IDLE if each.idle_since else "")
            notes = [*_container_notes(each, found.at)]
            yield _Row(name, _gauges(each), f"{each.waiting:.0%}", notes, bool(each.idle_since))


def _gauges(line: Line) -> list[_Gauge]:
    memory = f"{line.used_bytes / GIB:.1f}/{line.reserved_bytes / GIB:.1f}Gi"
    return [
        _Gauge(line.used_bytes, line.reserved_bytes, line.card_bytes, memory),
        _Gauge(line.busy, line.time_share, 1, f"{line.busy * 100:.0f}/{line.time_share:.0%}"),
    ]


def _age(since: datetime, now: datetime) -> str:
    return format_duration((now - since).total_seconds())


def _gpu_notes(gpu: GpuLine, now: datetime) -> Iterator[tuple[str, str]]:
    if gpu.stale:
        yield f"silent {_age(gpu.reported_at, now)}", _TROUBLE
    if gpu.problem:
        yield f"out of service: {gpu.problem}", _TROUBLE
    if gpu.slowdowns:
        yield f"slowed: {' '.join(gpu.slowdowns)}", "dim" if gpu.slowdowns == ("power_cap",) else _TROUBLE
    yield gpu.model, "dim"
    if gpu.sharing != "turns":
        yield gpu.sharing, "dim"
    if gpu.nvlink_peers:
        yield f"NVLink to {' '.join(map(str, gpu.nvlink_peers))}", "dim"


def _container_notes(line: ContainerLine, now: datetime) -> Iterator[tuple[str, str]]:
    if line.stale:
        yield "old figures", _TROUBLE
    if not line.enforced:
        yield "not enforced", _TROUBLE
    if line.memory:
        yield from _memory_notes(line.memory)
    if line.idle_since:
        yield f"IDLE {_age(line.idle_since, now)}", _IDLE
    if line.refusals:
        yield _count(line.refusals, "refusal"), _TROUBLE
    if line.throttled >= HINDERED:
        yield f"at limit {line.time_limit:.0%}", ""
    if line.profile and not line.idle_since:
        yield line.profile.category, "dim"


def _memory_notes(memory: ElasticMemory) -> Iterator[tuple[str, str]]:
    if memory.suspended_bytes:
        yield f"suspended {format_bytes(memory.suspended_bytes)}", "cyan"
    if memory.borrowed_bytes:
        yield f"borrows {format_bytes(memory.borrowed_bytes)}", "cyan"
    if memory.wake_seconds:
        yield f"wakes took {memory.wake_seconds:.0f}s", "dim"
    if memory.lent_bytes:
        yield f"waits for {format_bytes(memory.lent_bytes)}", _TROUBLE
    if memory.resize != "done":
        yield f"resize {memory.resize}", _TROUBLE if memory.resize == "refused" else ""


def _lay_out(rows: Sequence[_Row], width: int | None, ascii_only: bool) -> list[Text]:
    figures = [
        max(
            (len(gauge.figures) for row in rows if isinstance(gauge := row.gauges[column], _Gauge)), default=0
        )
        for column in (0, 1)
    ]
    waiting = max((len(row.waiting) for row in rows), default=0)
    name, bar = max((cell_len(row.name.plain) for row in rows), default=0), WIDEST_BAR
    if width:  # bars give way before names do
        room = width - sum(figures) - waiting - NOTES_WIDTH - 10
        bar = max(NARROWEST_BAR, min(bar, (room - name) // 2))
        name = min(name, max(NARROWEST_NAME, room - 2 * bar))
    lines = []
    for row in rows:
        cells = [_fitted(row.name, name, ascii_only)]
        for gauge, figure in zip(row.gauges, figures, strict=True):
            if isinstance(gauge, str):
                heading = gauge if len(gauge) <= bar + 1 + figure else gauge.split()[0]
                cells.append(Text(heading.ljust(bar + 1 + figure), "bold"))
            else:
                cells.append(_bar(gauge, bar, row.is_idle, ascii_only) + f" {gauge.figures:>{figure}}")
        cells.append(Text(row.waiting.rjust(waiting), "bold" if isinstance(row.gauges[0], str) else ""))
        lines.append(Text("  ").join([*cells, Text(", ").join(_text(*note) for note in row.notes)]))
        lines[-1].rstrip()
    return lines


def _fitted(name: Text, width: int, ascii_only: bool) -> Text:
    """The middle gives way, since the pods of one Deployment differ only at the end."""
    text, tail = name.plain, width // 2
    if cell_len(text) > width:
        text = text[: width - tail - 1] + ("~" if ascii_only else "…") + text[-tail:]
    fitted = Text(text, name.style)
    fitted.truncate(width, overflow="crop", pad=True)
    return fitted


def _bar(gauge: _Gauge, width: int, is_idle: bool, ascii_only: bool) -> Text:
    # Anything at all fills a cell.
    used, reserved = (
        min(width, max(round(width * value / gauge.whole), 1)) if value > 0 and gauge.whole else 0
        for value in (gauge.used, gauge.reserved)
    )
    counts = min(used, reserved), used - reserved, reserved - used, width - max(used, reserved)
    return Text.assemble(
        *(
            (kind[ascii_only] * count, "yellow" if is_idle and kind is not _FREE else kind[2])
            for kind, count in zip((_USED, _BORROWED, _UNUSED, _FREE), counts, strict=True)
        )
    )
