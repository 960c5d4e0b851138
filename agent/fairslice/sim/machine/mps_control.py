"""`nvidia-cuda-mps-control` for a simulated machine, which has a copy of this one file in `bin/`.

Options, commands and variables are those of NVIDIA's manual for the MPS v2 interface. What passes over the
socket is our own: a command and its reply, or the lines that `cuda/mps.c` sends.
"""

import contextlib
import ctypes
import fcntl
import os
import re
import select
import signal
import socket
import struct
import sys
from pathlib import Path

MAX_CLIENTS = 60
CONNECTION_FAILED, SERVER_NOT_READY, MAX_CLIENTS_REACHED = 805, 807, 808
PIPES = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
ADDRESS = str(PIPES / "control")
MARK = PIPES / "control.simulated"  # nothing here connects to a folder without it, which may be a real one's


class Limits:
    def __init__(self, percent: float, memory: dict[str, str]) -> None:
        self.percent, self.memory = percent, memory

    def obey(self, *words: str) -> str:
        match words:
            case ["get_active_thread_percentage"]:
                pass
            case ["set_active_thread_percentage", percent] if 0 < float(percent) <= 100:
                self.percent = float(percent)
            case ["get_device_pinned_mem_limit", device]:
                return self.memory.get(device, "0M")
            case ["set_device_pinned_mem_limit", device, size] if re.fullmatch("[0-9]+[GM]", size):
                self.memory[device] = size
                return ""
            case _:
                raise ValueError
        return f"{self.percent:.1f}"


class Server:
    """A process that holds a context on each card. It ends with the daemon, which holds `life` open."""

    def __init__(self, uid: int, defaults: Limits) -> None:
        self.uid, self.limits = uid, Limits(defaults.percent, dict(defaults.memory))
        self.clients: dict[socket.socket, int] = {}  # their PIDs
        self.faulted = self.closing = False
        self.life, other_end = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.dup2(other_end.fileno(), 0)
                os.closerange(3, 1 << 16)
                os.write(0, " ".join(_open_cards()).encode() + b"\n")
                os.read(0, 1)
            finally:
                os._exit(0)
        other_end.close()
        self.cards = self.life.recv(4096).decode().split()

    def terms(self) -> str:
        """As with some real daemons, a memory limit holds only if it names its card by index."""
        limits = (f"{uuid}={self.limits.memory.get(str(n), '')}" for n, uuid in enumerate(self.cards))
        return f"0 {self.pid} {self.limits.percent} {','.join(limits)}"

    def end(self) -> None:
        for connection in (self.life, *self.clients):
            connection.close()
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


class Daemon:
    def __init__(self, multiuser: bool) -> None:
        self.multiuser = multiuser
        self.defaults = Limits(float(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100)), {})
        self.server: Server | None = None
        self.callers: list[socket.socket] = []
        self.queued: list[socket.socket] = []  # clients that wait for a server of their own user
        self.quitters: list[socket.socket] = []
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        Path(ADDRESS).unlink(missing_ok=True)
        self.listener.bind(ADDRESS)
        Path(ADDRESS).chmod(0o666)
        self.listener.listen(socket.SOMAXCONN)
        MARK.touch()

    def run(self) -> None:
        (PIPES / "nvidia-cuda-mps-control.pid").write_text(f"{os.getpid()}\n")
        while self.server or not self.quitters:
            served = [self.server.life, *self.server.clients] if self.server else []
            # One at a time, since each may close the others.
            ready = select.select([*served, *self.callers, self.listener], [], [])[0][0]
            if ready is self.listener:
                self.callers.append(self.listener.accept()[0])
            elif ready in self.callers:
                self._hear_caller(ready)
            elif self.server:
                self._hear_served(self.server, ready)
            if self.server and self.server.closing and not self.server.clients:
                self._end_server()
            self.queued = [client for client in self.queued if not self._admit(client)]
        for path in (ADDRESS, MARK, PIPES / "nvidia-cuda-mps-control.pid"):
            Path(path).unlink(missing_ok=True)

    def _hear_caller(self, caller: socket.socket) -> None:
        self.callers.remove(caller)
        words = _receive(caller).split()
        if words == ["client"]:
            self.queued.append(caller)
        elif words == ["quit"]:  # its caller waits until the daemon has gone
            self.quitters.append(caller)
            if self.server:
                self.server.closing = True
        else:
            try:
                _send(caller, self._obey(words))
            except ValueError:
                _send(caller, "Invalid command")
            caller.close()

    def _hear_served(self, server: Server, connection: socket.socket) -> None:
        if connection is server.life:
            self._end_server()
        elif _receive(connection) == "fault":
            server.faulted = True
            for client in server.clients:
                _send(client, "fault")
        else:
            connection.close()
            del server.clients[connection]
            server.faulted &= bool(server.clients)

    def _obey(self, words: list[str]) -> str:
        server = self.server
        match words:
            case ["get_server_list"]:
                return str(server.pid) if server else ""
            case ["start_server", "-uid", uid]:
                self._provide_server(int(uid))
                return ""
            case [command, *arguments] if "_default_" in command:
                return self.defaults.obey(command.replace("_default_", "_"), *arguments)
            case [command, pid, *arguments] if server and int(pid) == server.pid:
                return self._obey_for(server, command, *arguments)
            case [_, pid, *_] if pid.isdigit():
                return f"Server {pid} not found"
        raise ValueError

    def _obey_for(self, server: Server, *words: str) -> str:
        match words:
            case ["get_server_status"]:
                return "FAULT" if server.faulted else "ACTIVE"
            case ["get_client_list"]:
                return "\n".join(map(str, server.clients.values()))
            case ["shutdown_server"]:
                server.closing = True
            case ["shutdown_server", "-f"]:
                self._end_server()
            case _:
                return server.limits.obey(*words)
        return ""

    def _provide_server(self, uid: int) -> bool:
        """False while another user's server has clients."""
        uid = os.getuid() if self.multiuser else uid
        if self.server and (self.server.uid != uid or self.server.closing):
            self.server.closing = True
            if self.server.clients:
                return False
            self._end_server()
        if not self.server and not self.quitters:
            self.server = Server(uid, self.defaults)
            if not self.server.cards:
                self._end_server()
        return True

    def _admit(self, client: socket.socket) -> bool:
        """False if it must wait."""
        pid, uid, _ = struct.unpack("iII", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if not self.quitters and not self._provide_server(uid):
            return False
        if self.quitters or not self.server:
            refusal = CONNECTION_FAILED
        elif self.server.faulted:
            refusal = SERVER_NOT_READY
        elif len(self.server.clients) == MAX_CLIENTS:
            refusal = MAX_CLIENTS_REACHED
        else:
            self.server.clients[client] = pid
            _send(client, self.server.terms())
            return True
        _send(client, str(refusal))
        client.close()
        return True

    def _end_server(self) -> None:
        if self.server:
            self.server.end()
        self.server = None


def _open_cards() -> list[str]:
    Path("/proc/self/comm").write_text("nvidia-cuda-mps-server")
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = os.devnull  # the server is no client
    cuda = ctypes.CDLL(str(Path(__file__).resolve().parent.parent / "lib/libcuda.so.1"))
    uuid, context = ctypes.create_string_buffer(16), ctypes.c_void_p()
    cards: list[str] = []
    cuda.cuInit(0)
    while cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), len(cards)) == 0:
        cuda.cuDeviceGetUuid_v2(uuid, len(cards))
        cards.append(re.sub("(.{8})(.{4})(.{4})(.{4})", r"GPU-\1-\2-\3-\4-", uuid.raw.hex(), count=1))
    return cards


def _receive(connection: socket.socket) -> str:
    try:
        return connection.recv(1 << 16).decode(errors="replace")
    except OSError:
        return ""


def _send(connection: socket.socket, text: str) -> None:
    with contextlib.suppress(OSError):
        connection.send(text.encode())


def _serve(options: set[str]) -> int:
    PIPES.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(PIPES / "control_lock", os.O_CREAT, 0o644), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print("An instance of this daemon is already running")
        return 1
    daemon = Daemon("-multiuser-server" in options)
    if "-d" in options:
        if os.fork():
            os._exit(0)
        os.setsid()
        for fd in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    daemon.run()
    return 0


def _relay_commands() -> int:
    for command in filter(str.strip, sys.stdin):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as daemon:
            if not MARK.exists() or daemon.connect_ex(ADDRESS):
                print("Cannot find MPS control daemon process")
                return 1
            _send(daemon, command)
            if reply := _receive(daemon):
                print(reply, flush=True)
    return 0


def main(options: set[str]) -> int:
    if not options:
        return _relay_commands()
    if options - {"-multiuser-server"} in ({"-d"}, {"-f"}):
        return _serve(options)
    print("usage: nvidia-cuda-mps-control [-d | -f] [-multiuser-server]")
    return 1


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1:])))
