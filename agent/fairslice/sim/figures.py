"""Pictures in files. matplotlib comes with the `plot` extra, so it is imported only when one is drawn."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fairslice.core.errors import InputError, quoted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")


def check_path(path: Path) -> None:
    """Find what can be found wrong before the run, not after it."""
    if not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: install fairslice with its `plot` extra")
    if path.suffix[1:].lower() not in FORMATS:
        raise InputError(f"--plot is {quoted(path)}: end the name with .{' or .'.join(FORMATS)}")
    if not path.parent.is_dir():
        raise InputError(f"--plot is in {quoted(path.parent)}, which is not a folder: create it first")


@contextmanager
def drawing(path: Path, inches: tuple[float, float]) -> Iterator["Figure"]:
    import matplotlib.figure

    with matplotlib.rc_context({"text.parse_math": False}):  # names come from users' files
        figure = matplotlib.figure.Figure(figsize=inches, layout="constrained")
        yield figure
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}: give --plot another path") from None
