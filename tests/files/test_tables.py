"""Tables as people save them."""

import pytest

from fairslice.core.errors import InputError
from fairslice.files import tables
from fairslice.files.tables import read_table

PLAIN = "name,cpu_milli\ncafé,12000\nb,5\n"


def read(tmp_path, content: str | bytes, max_rows: int = 10) -> list[tuple[str, int]]:
    path = tmp_path / "t.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_table(path, ["name", "cpu_milli"], ["absent"], max_rows=max_rows)
    return [(row.text("name") + row.text("absent"), row.integer("cpu_milli", 0, 10**6)) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(("“5 €”\n" + PLAIN).encode(encoding) for encoding in ("utf-8", "cp1252")),
        *(PLAIN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",,\n", "\n,\n", "\n# note\n")),
        *(PLAIN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(PLAIN.replace("12000", number) for number in ('"12,000"', "12\u00a0000", "1.2E+04", "12000.0")),
        PLAIN + "Total,12005\n",
        f"```csv\n{PLAIN}```\n",
        "Pods, March\n\n" + PLAIN,
        "sep=;\nname;cpu_milli\ncafé;12.000,00\nb;5,0",
        'note,CPU Milli,Name\n"two\nlines, quoted",12000,café\n,5,b\n',
        "name,cpu_milli\ncafé,12000\nname,cpu_milli\nb,5\n",
    ],
)
def test_the_way_a_table_was_saved_makes_no_difference(tmp_path, content):
    assert read(tmp_path, content) == [("café", 12000), ("b", 5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: no column is named name or cpu_milli"),
        ("title\nname,cpu\n", "line 2: no column is named cpu_milli"),
        ("name,cpu_milli\n", "line 1: nothing follows the header"),
        ("name,cpu_milli,Name\n", "line 1: two columns are named name"),
        ("name,cpu_milli\n\na,lots\n", "line 3: cpu_milli is 'lots': write a whole number from 0 to"),
        ("name,cpu_milli\na,-1\n", "line 2: cpu_milli is '-1'"),
        ("name,cpu_milli\na,0.5\n", "line 2: cpu_milli is '0.5'"),
        ("name,cpu_milli\na,1e99\n", "line 2: cpu_milli is '1e99'"),
        ("name,cpu_milli\na\n", "line 2: cpu_milli is empty"),
        ("name,cpu_milli\na,12,000\n", "line 2: 3 cells under 2 headings"),
        ("name;cpu_milli\na;12.000\n", "line 2: .* thousands or for decimals"),
        ('name,cpu_milli\n"a,1\nb,2\n', "line 2: .* double quotes are paired"),
        (b"PK\x03\x04\0\0", "is not text"),
        ("name,cpu_milli\n" + "a,1\n" * 11, "line 12: more than 10 rows"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        read(tmp_path, content)


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", len(PLAIN) - 1)
    with pytest.raises(InputError, match="is larger than"):
        read(tmp_path, PLAIN)
