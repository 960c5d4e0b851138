"""Arrival traces: tables with a TIMESTAMP column."""

import re
from datetime import UTC, datetime
from pathlib import Path

from fairslice.core.units import SECOND
from fairslice.files.tables import TableRow, read_table

MAX_ROWS = 2_000_000
_COLUMN = "TIMESTAMP"


def read_arrivals_ns(path: Path, speed: float) -> list[int]:
    """In order, counted from the first, and `speed` times as fast as they were recorded."""
    times_s = sorted(map(_seconds, read_table(path, [_COLUMN], max_rows=MAX_ROWS)))
    return [round((time_s - times_s[0]) / speed * SECOND) for time_s in times_s]


def _seconds(row: TableRow) -> float:
    text = row.text(_COLUMN)
    if not re.search(r"[-:/]", text):
        return row.number(_COLUMN, 0, 1e11)
    # Day and month cannot be told apart in other orders, and a time without its seconds has lost too much.
    if match := re.fullmatch(r"(\d{4})[-/.](\d\d)[-/.](\d\d)[ T]+(\d\d?:\d\d:\d\d\S*)( ?\S*)", text):
        year, month, day, clock, zone = match.groups()
        clock = clock if clock[2] == ":" else f"0{clock}"
        try:
            moment = datetime.fromisoformat(f"{year}-{month}-{day} {clock}{zone.strip().replace('UTC', 'Z')}")
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (ValueError, OverflowError):
            pass
    raise row.mistake(_COLUMN, "write a time like 2023-11-16 18:15:46.68, or a number of seconds")
