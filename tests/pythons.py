"""Ways to change the Python that a test's child processes run."""

import os
from pathlib import Path

# Python has these only if it was built against recent headers of Linux and glibc. conda-forge's 3.12 lacks
# all but F_OFD_*, which builds for glibc 2.12 lack too.
OPTIONAL_NAMES = {
    "fcntl": r"F_(ADD|GET)_SEALS|F_SEAL_\w+|F_OFD_\w+",
    "mmap": r"MADV_FREE",
    "os": r"memfd_create|MFD_\w+|pidfd_open|P_PIDFD|RWF_\w+|copy_file_range",
    "select": r"EPOLLEXCLUSIVE",
    "signal": r"pidfd_send_signal",
    "socket": r"SO_INCOMING_CPU|TCP_NOTSENT_LOWAT|IPPROTO_MPTCP",
}

WITHOUT_OPTIONAL_NAMES = f"""
import re
for module, pattern in {OPTIONAL_NAMES!r}.items():
    for name in filter(re.compile(pattern).fullmatch, dir(__import__(module))):
        delattr(__import__(module), name)
"""


def at_start(folder: Path, code: str) -> dict[str, str]:
    """The variables under which every Python process runs `code` first."""
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
