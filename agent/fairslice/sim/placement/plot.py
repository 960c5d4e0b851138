"""A picture of one run. Importing this needs the `plot` extra."""

from pathlib import Path

from matplotlib.figure import Figure

from fairslice.core.errors import InputError, quoted
from fairslice.sim.placement.replay import Outcome

FORMATS = ("png", "svg", "pdf")


def check_path(path: Path) -> None:
    """Find what can be found wrong before the run, not after it."""
    if path.suffix[1:].lower() not in FORMATS:
        raise InputError(f"--plot is {quoted(path)}: end the name with .{' or .'.join(FORMATS)}")
    if not path.parent.is_dir():
        raise InputError(f"--plot is in {quoted(path.parent)}, which is not a folder: create it first")


def save(outcome: Outcome, title: str, offered_percent: int, path: Path) -> None:
    """Allocation against arrivals, beside the most that any policy could have allocated."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    bound = outcome.arrived.clip(max=min(offered_percent, 100))
    axes.plot(outcome.arrived, bound, color="0.6", linestyle="--", label="no waste")
    axes.plot(outcome.arrived, outcome.allocated, label="allocated")
    if (first_refusal := outcome.first_refusal_percent()) is not None:
        axes.axvline(first_refusal, color="tab:red", linestyle=":", label="first GPU pod refused")
    axes.set(title=title, xlabel="arrived, % of GPUs", ylabel="allocated, % of GPUs", xlim=0, ylim=(0, 102))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}: give --plot another path") from None
