"""`fairslice simulate`"""

import click

from fairslice.cli import LazyGroup


@click.group(
    "simulate",
    cls=LazyGroup,
    prefix="fairslice.cli.simulate.",
    summaries={
        "gpu": "Run the fair queue in virtual time, on a scenario or a trace.",
        "placement": "Replay a trace of pods through a placement policy.",
        "pools": "Play a scenario or a trace of jobs against a policy of Pools.",
        "sharing": "Compare five ways to share a GPU on the same workloads.",
    },
)
def command() -> None:
    """Try a policy on a model before it is live."""
