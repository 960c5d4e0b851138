"""A picture of one run."""

from pathlib import Path

from fairslice.sim import figures
from fairslice.sim.placement.replay import Outcome


def save(outcome: Outcome, title: str, offered_percent: int, path: Path) -> None:
    """Allocation against arrivals, beside the most that any policy could have allocated."""
    with figures.drawing(path, (7, 4.5)) as figure:
        axes = figure.subplots()
        bound = outcome.arrived.clip(max=min(offered_percent, 100))
        axes.plot(outcome.arrived, bound, color="0.6", linestyle="--", label="no waste")
        axes.plot(outcome.arrived, outcome.allocated, label="allocated")
        if (first_refusal := outcome.first_refusal_percent()) is not None:
            axes.axvline(first_refusal, color="tab:red", linestyle=":", label="first GPU pod refused")
        axes.set(
            title=title, xlabel="arrived, % of GPUs", ylabel="allocated, % of GPUs", xlim=0, ylim=(0, 102)
        )
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
