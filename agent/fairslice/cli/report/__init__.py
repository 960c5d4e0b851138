"""`fairslice report`"""

import asyncio
import contextlib
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TextIO, get_args

import click

from fairslice.cli.report import page, tables
from fairslice.cli.terminal import as_json, printable
from fairslice.core.chargeback.model import Grouping, Observations
from fairslice.core.chargeback.report import usage_report
from fairslice.core.errors import InputError, quoted
from fairslice.core.units import parse_duration_s
from fairslice.files.price_files import read_prices
from fairslice.prometheus.client import connect
from fairslice.prometheus.usage import observe

SHORTEST, LONGEST = timedelta(seconds=1), timedelta(days=1100)
MAX_TOKEN_LENGTH = 16_384
FORMS = {"text": tables.as_text, "json": as_json, "csv": tables.as_csv, "html": page.as_html}


@click.command("report")
@click.option(
    "--prometheus",
    metavar="URL",
    required=True,
    envvar="FAIRSLICE_PROMETHEUS",
    show_envvar=True,
    help="Its address.",
)
@click.option("--token-file", type=click.File(errors="replace"), help="A file with a bearer token for it.")
@click.option(
    "--from", "start", metavar="TIME", default="7d", show_default=True, help="The start of the period."
)
@click.option("--to", "end", metavar="TIME", default="now", show_default=True, help="Its end.")
@click.option(
    "--by",
    type=click.Choice(get_args(Grouping)),
    default="pool",
    show_default=True,
    help="What each line is of.",
)
@click.option(
    "--match",
    "matches",
    metavar="LABEL=VALUE",
    multiple=True,
    help="Count only series with this label; repeatable.",
)
@click.option(
    "--prices", type=click.Path(path_type=Path), help="A CSV file with the columns model and price."
)
@click.option(
    "-o",
    "--output",
    type=click.Choice(list(FORMS)),
    default="text",
    show_default=True,
    help="The form of the report.",
)
def command(
    prometheus: str,
    token_file: TextIO | None,
    start: str,
    end: str,
    by: Grouping,
    matches: tuple[str, ...],
    prices: Path | None,
    output: str,
) -> None:
    """Add up the GPU-hours reserved, used, borrowed and wasted in a period, and what they cost.

    A TIME is how long ago, like 30d, or a date, like 2030-01-31 or 2030-01-31T17:00+01:00. With no zone it
    is in UTC, and a date means the start of that day.
    """
    now = datetime.now(UTC).replace(microsecond=0)
    first, last = _moment("--from", start, now), min(_moment("--to", end, now), now)
    if not SHORTEST <= last - first <= LONGEST:
        raise InputError(f"--from must be in the past and before --to, by up to {LONGEST.days} days")
    price_list, labels = read_prices(prices) if prices else None, dict(map(_match, matches))

    async def ask() -> Observations:
        async with connect(
            prometheus, token_file.read(MAX_TOKEN_LENGTH).strip() if token_file else ""
        ) as client:
            return await observe(client, first, last, labels)

    report = usage_report(asyncio.run(ask()), by, price_list)
    click.echo(FORMS[output](report))
    for note in report.notes if output == "csv" else ():
        click.echo(printable(note), err=True)


def _moment(flag: str, text: str, now: datetime) -> datetime:
    with contextlib.suppress(InputError, OverflowError):
        return now if text == "now" else now - timedelta(seconds=parse_duration_s(text))
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text.strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    raise InputError(f"{flag} is {quoted(text)}: write how long ago, like 30d, or a date, like 2030-01-31")


def _match(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r'([a-zA-Z_][a-zA-Z0-9_]*)=(?!~)("?)(.*)\2', text)):
        raise InputError(f"--match is {quoted(text)}: write a label and its value, like namespace=vision")
    return found[1], found[3]
