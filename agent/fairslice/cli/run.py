"""`fairslice run`"""

import fcntl
import os
import re
import shutil
import signal
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import grpc

from fairslice._proto import agent_pb2 as pb
from fairslice._proto.agent_pb2_grpc import AgentStub
from fairslice.cli import state_dir_option
from fairslice.core.devices import visible_devices
from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.memory import LIMIT, SHOWN, parse_size
from fairslice.core.requests.request import parse_settings
from fairslice.core.tenants.edits import prepend_paths
from fairslice.core.units import parse_bytes
from fairslice.service import linux
from fairslice.service.sockets import AGENT_SOCKET, short_path

TIMEOUT_S = 30
# Far from the low numbers that shell scripts redirect.
LOWEST_LOCK_FD = 200


@click.command("run", context_settings={"allow_interspersed_args": False})
@state_dir_option
@click.option("--memory", required=True, metavar="2Gi", help="The quota, rounded up to slices of 256Mi.")
@click.option(
    "--memory-limit", metavar="8Gi", help="Borrow idle memory up to this, and be suspended to give it back."
)
@click.option(
    "--memory-shown",
    type=click.Choice(["guarantee", "limit"]),
    help="What size queries show.  [default: guarantee]",
)
@click.option("--time-share", metavar="0.3", help="Guaranteed part of the time.  [default: that of memory]")
@click.option("--time-limit", metavar="0.5", help="The most it may use, even of an idle GPU.")
@click.option("--latency-sensitive", is_flag=True, help="Go first while within the share.")
@click.option(
    "--gpu",
    metavar="N[,N...]",
    help="GPUs by index; the quota is on each.  "
    "[default: those in CUDA_VISIBLE_DEVICES, or else the best fit]",
)
@click.option("--name", help="The `container` label in metrics.  [default: the command and its PID]")
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
def command(
    state_dir: Path,
    memory: str,
    memory_limit: str | None,
    memory_shown: str | None,
    time_share: str | None,
    time_limit: str | None,
    latency_sensitive: bool,
    gpu: str | None,
    name: str | None,
    words: tuple[str, ...],
) -> None:
    """Run a command as a tenant of a standalone agent.

    This process becomes the command, so signals, output and exit status are the command's own.
    """
    given = {"time-share": time_share, "time-limit": time_limit, "latency-sensitive": str(latency_sensitive)}
    if memory_limit is not None:
        parse_size("--memory-limit", memory_limit)
    elif memory_shown == "limit":
        raise InputError("--memory-shown is limit, but there is none: give --memory-limit")
    given |= {LIMIT: memory_limit, SHOWN: memory_shown}
    settings = {key: value for key, value in given.items() if value is not None}
    parse_settings(settings, "--")  # so that a mistake is named even with no agent running
    memory_bytes = min(parse_bytes(memory), 2**63)
    if not shutil.which(words[0]):
        raise InputError(f"cannot run {quoted(words[0])}: no such command, or it is not executable")
    label = os.fsencode(f"{Path(words[0]).name[:200]}-{os.getpid()}" if name is None else name)
    visible = os.environ.get(visible_devices.VARIABLE) if gpu is None else None
    request = pb.AdmitRequest(
        name=label.decode(errors="replace"),
        memory_bytes=memory_bytes,
        settings=settings,
        gpu_indexes=_parse_indexes(gpu),
        pid=os.getpid(),
        visible_devices=[] if visible is None else visible_devices.parse(visible),
        in_bus_order=os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID",
    )
    admission = _admit_from_child(state_dir, request)
    if request.visible_devices and not admission.knows_visible_devices:
        raise InputError(
            f"the agent is of an earlier release, which ignores {visible_devices.VARIABLE}: "
            "restart the agent, or give --gpu"
        )
    _become(words, admission)


def _parse_indexes(text: str | None) -> list[int]:
    if text is not None and not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", text):
        raise InputError(f"--gpu is {quoted(text)}: write an index as nvidia-smi shows it, like 0 or 0,1")
    return list(map(int, text.split(","))) if text else []


def _admit_from_child(state_dir: Path, request: pb.AdmitRequest) -> pb.AdmitResponse:
    """gRPC's threads outlive its channels, and one that starts during an exec prints an error."""
    reader_fd, writer_fd = os.pipe()
    if (child := os.fork()) == 0:
        try:
            response = ask_standalone(state_dir, lambda agent: agent.Admit(request, timeout=TIMEOUT_S))
            answer, status = response.SerializeToString(), 0
        except BaseException as error:
            answer, status = str(error).encode(errors="replace"), 2
        os.write(writer_fd, answer)
        os._exit(status)
    os.close(writer_fd)
    with os.fdopen(reader_fd, "rb") as reader:
        answer = reader.read()
    if os.waitpid(child, 0)[1] != 0:
        raise InputError(answer.decode())
    return pb.AdmitResponse.FromString(answer)


def ask_standalone(state_dir: Path, call: Callable[[AgentStub], Any]) -> Any:
    try:
        with short_path(state_dir / AGENT_SOCKET) as path, grpc.insecure_channel(f"unix:{path}") as channel:
            return call(AgentStub(channel))
    except (OSError, grpc.RpcError) as error:
        if isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.INVALID_ARGUMENT:
            raise InputError(error.details()) from None
        if isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.UNIMPLEMENTED:
            raise InputError("the agent is of an earlier release, which cannot do that: restart it") from None
        raise InputError(
            f"no agent answers in {state_dir}: start `fairslice agent --standalone` as this user, "
            "with the same --state-dir"
        ) from None


def _become(words: tuple[str, ...], admission: pb.AdmitResponse) -> None:
    # This kind of lock passes to children, so the tenant lasts until the last of them has ended.
    with Path(admission.locks_path).open("rb") as locks:
        inherited_fd = fcntl.fcntl(locks, fcntl.F_DUPFD, LOWEST_LOCK_FD)
    fcntl.fcntl(inherited_fd, linux.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 0, 1, 0))

    environment = prepend_paths({**os.environ, **admission.environment}, admission.search_paths)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, environment)
    except OSError as error:
        raise InputError(f"cannot run {quoted(words[0])}: {error.strerror}") from None
