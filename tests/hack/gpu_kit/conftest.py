import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.hack.gpu_kit.stranger import Stranger, find_python
from tests.manual import CHECKOUT


@pytest.fixture(scope="session")
def archive(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """For the Python that is expected beside a card, and for the one that runs it here."""
    path = tmp_path_factory.mktemp("kit") / "kit.tar.gz"
    options = ["--python=3.12", f"--python={find_python().version}", f"--output={path}"]
    subprocess.run([sys.executable, "-m", "hack.gpu_kit.build", *options], cwd=CHECKOUT, check=True)
    return path


@pytest.fixture
def stranger(archive: Path) -> Iterator[Stranger]:
    # Not in pytest's folder, which no other user may enter.
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(archive, folder)
        yield Stranger(Path(folder), archive.name)
