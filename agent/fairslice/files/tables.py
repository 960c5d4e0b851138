"""Tables of text, read as editors and spreadsheets really save them.

Encoding, separator, titles, comments, totals, empty rows and the spelling of headings make no difference.
A number that can be read in two ways is refused, never guessed.
"""

import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import charset_normalizer

from fairslice.core.errors import InputError, quoted
from fairslice.core.units import MIB, format_bytes

MAX_FILE_BYTES = 256 * MIB
MAX_LINES_ABOVE_HEADER = 50

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_SEPARATORS = ",;\t|"
_BLANKS = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "none", "null"})
_TOTALS = frozenset({"total", "totals", "grandtotal", "subtotal"})
_PLAIN = re.compile(r"\+?([0-9]{1,30}([.,][0-9]{0,30})?|[.,][0-9]{1,30})([eE][-+]?[0-9]{1,2})?")
_GROUPED = re.compile(
    r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[ ,.'\u2019])[0-9]{3}(?:(?P=mark)[0-9]{3}){0,8})"
    r"(?:(?!(?P=mark))[.,](?P<part>[0-9]{1,30}))?"
)
_EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


@dataclass(frozen=True)
class TableRow:
    path: Path
    line: int
    cells: Mapping[str, str]  # by the names given to `read_table`
    separator: str
    columns: Collection[str]  # those that the header has; a short row has fewer cells

    def mistake(self, column: str, cure: str) -> InputError:
        cell = self.cells.get(column)
        return InputError(
            f"{self.path}, line {self.line}: {column} is {quoted(cell) if cell else 'empty'}: {cure}"
        )

    def text(self, column: str) -> str:
        """The cell, or "" if it is absent or holds a word for nothing, such as N/A."""
        cell = self.cells.get(column, "")
        return "" if cell.casefold() in _BLANKS else cell

    def integer(self, column: str, lowest: int, highest: int) -> int:
        value = self._decimal(column)
        if value is None or not lowest <= value <= highest or value != int(value):
            raise self.mistake(column, f"write a whole number from {lowest} to {highest}")
        return int(value)

    def number(self, column: str, lowest: float, highest: float) -> float:
        value = self._decimal(column)
        if value is None or not lowest <= float(value) <= highest:
            raise self.mistake(column, f"write a number from {lowest:g} to {highest:g}")
        return float(value)

    def _decimal(self, column: str) -> Decimal | None:
        cell = self.text(column)
        # Where commas part the cells, a point is the decimal mark. Elsewhere either mark may be.
        if _EITHER_WAY.fullmatch(cell):
            if self.separator != ",":
                raise self.mistake(
                    column, "its mark may stand for thousands or for decimals; save numbers with no grouping"
                )
            return Decimal(cell.replace(",", ""))
        if grouped := _GROUPED.fullmatch(cell):
            return Decimal(f"{grouped['whole'].replace(grouped['mark'], '')}.{grouped['part'] or 0}")
        return Decimal(cell.replace(",", ".")) if _PLAIN.fullmatch(cell) else None


def read_table(
    path: Path, required: Collection[str], optional: Collection[str] = (), *, max_rows: int
) -> Iterator[TableRow]:
    """The rows below the header, of which there is at least one. Other columns are ignored."""
    text = _read_text(path)
    header_line, separator, headings = _find_header(path, text, required)
    positions = {
        name: headings.index(_key(name)) for name in (*required, *optional) if _key(name) in headings
    }
    for name in positions:
        if headings.count(_key(name)) > 1:
            raise InputError(f"{path}, line {header_line}: two columns are named {name}: remove one")

    count = 0
    for line, cells in _records(path, text, separator, header_line):
        if not any(cells) or (cells[0].startswith(("#", "```")) and not any(cells[1:])):
            continue
        if _key(cells[0]) == headings[0] and list(map(_key, cells)) == headings:
            continue  # files joined end to end repeat their header
        if _key(cells[0]) in _TOTALS:
            continue
        if any(cells[len(headings) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(headings)} headings: "
                f"put double quotes around any cell that holds {quoted(separator)}"
            )
        count += 1
        if count > max_rows:
            raise InputError(f"{path}, line {line}: more than {max_rows:,} rows: use a part of the file")
        named = {name: cells[at] for name, at in positions.items() if at < len(cells)}
        yield TableRow(path, line, named, separator, positions)
    if not count:
        raise InputError(f"{path}, line {header_line}: nothing follows the header: add at least one row")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}: give the path of a CSV file") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {format_bytes(MAX_FILE_BYTES)}: use a part of the file")

    # Figures look like noise in every encoding, so it is given no sample to judge: the first that fits wins.
    decoded = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False, cp_isolation=_ENCODINGS
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise InputError(f"{path} is not text: unpack it, or export it from the spreadsheet as CSV in UTF-8")
    # NFKC makes plain spaces of no-break ones. Byte-order marks and DOS's end mark carry no meaning.
    return re.sub("[\ufeff\u200b\x1a]", "", unicodedata.normalize("NFKC", text))


def _find_header(path: Path, text: str, required: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line that names every required column, the separator with which it does, and its headings."""
    closest_line, fewest_missing = 1, list(required)
    top = itertools.islice(io.StringIO(text, newline=None), MAX_LINES_ABOVE_HEADER + 1)
    for (line, content), separator in itertools.product(enumerate(top, 1), _SEPARATORS):
        cells = next(csv.reader([content[: csv.field_size_limit()]], delimiter=separator), [])
        headings = list(map(_key, cells))
        missing = [name for name in required if _key(name) not in headings]
        if not missing:
            return line, separator, headings
        if len(missing) < len(fewest_missing):
            closest_line, fewest_missing = line, missing
    raise InputError(
        f"{path}, line {closest_line}: no column is named {' or '.join(fewest_missing)}: "
        f"start the file with a header that has {','.join(required)}"
    )


def _records(path: Path, text: str, separator: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each record below the header, with the line on which it starts."""
    below = itertools.islice(io.StringIO(text, newline=None), header_line, None)
    # Strict, or a quote that is never closed would silently swallow the rest of the file.
    reader = csv.reader(map(str.rstrip, below), delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}: check that its double quotes are paired") from None


def _key(heading: str) -> str:
    """`CPU milli`, `cpuMilli` and `cpu_milli` name the same column."""
    return re.sub(r"[\W_]+", "", heading.casefold())
