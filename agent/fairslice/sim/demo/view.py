"""How a scene looks: live bars on a terminal, plain text anywhere else."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fairslice.core.units import format_bytes
from fairslice.sim.demo.story import Row, Scene

BAR_CELLS = 30


def render(scene: Scene, plain: bool) -> RenderableType:
    table = Table(box=None, header_style="dim", padding=(0, 1))
    table.add_column("pod")
    table.add_column("share", justify="right")
    table.add_column("GPU time (| is its due)", no_wrap=True)
    for heading in ("got", "due", "memory"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in scene.rows:
        memory = "/".join(format_bytes(size) for size in (row.memory_bytes, row.quota_bytes) if size)
        figures = f"{row.received:6.1%}", f"{row.entitled:6.1%}", memory
        table.add_row(row.name, f"{row.time_share:g}", _bar(row, plain), *figures)
    footer = Text(f" The simulated GPU is {scene.busy:.1%} busy.\n", style="dim")
    return Group(
        Text(scene.title, style="bold"), table, *([Text(f" {scene.note}")] if scene.note else []), footer
    )


def _bar(row: Row, plain: bool) -> Text:
    full, empty = "#." if plain else "█·"
    filled = min(BAR_CELLS, round(row.received * BAR_CELLS))
    colour = "green" if abs(row.received - row.entitled) < 0.03 else "red"
    cells = [(full, colour)] * filled + [(empty, "dim")] * (BAR_CELLS - filled)
    cells.insert(round(row.entitled * BAR_CELLS), ("|", "bold"))
    return Text.assemble(*cells)
