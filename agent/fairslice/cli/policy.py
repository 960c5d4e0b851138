"""`fairslice policy`"""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import click

from fairslice.cli import NumberRange, output_option
from fairslice.cli.terminal import as_json
from fairslice.core.pool_specs.spec import MAX_POOL_GPUS
from fairslice.files import pool_files


@click.group("policy")
def command() -> None:
    """Work with files of Pools."""


@command.command()
@click.argument("paths", metavar="FILE...", type=click.Path(path_type=Path), nargs=-1, required=True)
@click.option("--gpus", type=NumberRange(0, MAX_POOL_GPUS), help="The size of the cluster, for warnings.")
@output_option
def check(paths: tuple[Path, ...], gpus: float | None, output: str) -> None:
    """Check Pools, with no cluster. The status is 0, or 2 if there is a mistake.

    The files, YAML or JSON, together make one policy. `-` is standard input.
    """
    verdict = pool_files.check(paths, gpus, datetime.now(UTC))
    if output == "json":
        report = {
            "valid": not verdict.errors,
            "pools": list(verdict.policy.pools),
            "errors": [asdict(diagnostic) for diagnostic in verdict.errors],
            "warnings": [asdict(diagnostic) for diagnostic in verdict.warnings],
        }
        click.echo(as_json(report))
    else:
        for label, diagnostics in (("Warning", verdict.warnings), ("Error", verdict.errors)):
            for diagnostic in diagnostics:
                click.echo(f"{label}: {diagnostic}", err=True)
        if not verdict.errors:
            count = len(verdict.policy.pools)
            click.echo(f"{count} pool{'s' * (count != 1)}, no mistakes")
    if verdict.errors:
        raise SystemExit(2)
