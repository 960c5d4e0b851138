"""Writing to a terminal what other people named and wrote."""

import json
from collections.abc import Mapping, Sequence

from pydantic import BaseModel


def printable(text: str) -> str:
    """Escape sequences, line breaks and changes of direction become text that shows them."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def as_json(report: BaseModel | Mapping[str, object]) -> str:
    """What `-o json` prints. Keys are in snake_case, and within a version they are only ever added."""
    if isinstance(report, BaseModel):
        report = report.model_dump(mode="json", by_alias=False)
    # Unlike pydantic's, this writer escapes all that is not ASCII, and with it the controls beyond.
    return json.dumps({"version": 1, **report}, indent=2)


def columns(rows: Sequence[Sequence[str]], numbers_from: int | None = None) -> list[str]:
    """As kubectl prints a table. The columns from `numbers_from` on are set to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first = len(widths) if numbers_from is None else numbers_from
    return [
        "   ".join(
            cell.rjust(widths[at]) if at >= first else cell.ljust(widths[at]) for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]
