"""One tenant, the rogue, misbehaves."""

import contextlib
import signal
import threading

from hack.harness import nonsense, rogue
from hack.soak.faults.fault import Course, fault
from hack.soak.promises import Judge
from hack.soak.world import World


@fault("rogue")
def tenant_killed(world: World, judge: Judge) -> Course:
    world.rogue.programs[0].kill()
    zombie = world.rogue.programs.pop()
    yield
    world.start_container(world.rogue)
    zombie.end()


@fault("rogue")
def tenant_stopped(world: World, judge: Judge) -> Course:
    world.rogue.programs[0].send_signal(signal.SIGSTOP)
    yield
    world.rogue.programs[0].send_signal(signal.SIGCONT)


@fault("rogue")
def ledger_damaged(world: World, judge: Judge) -> Course:
    rogue.scribble_on_ledger(world.rogue.programs[0].pid, world.chance)
    yield
    world.start_container(world.rogue)


@fault("rogue", needs="agent arbiter")
def tenant_talks_nonsense(world: World, judge: Judge) -> Course:
    """Truncated, huge and senseless messages, and then none."""
    with contextlib.ExitStack() as stack:
        for sock in rogue.crowd(stack, world.rogue.folder, 20):
            messages = [nonsense.message(world.chance, [nonsense.REPORT], 0, 0.1) for _ in range(10)]
            messages += [bytes(100_000)] * world.chance.randrange(2)
            with contextlib.suppress(OSError):
                sock.setblocking(False)
                for message in messages:
                    sock.send(message)
        yield


@fault("rogue", needs="agent arbiter")
def tenant_floods(world: World, judge: Judge) -> Course:
    def flood() -> None:
        while not over.wait(0.002):
            rogue.clamour(socks)

    over = threading.Event()
    with contextlib.ExitStack() as stack:
        socks = rogue.crowd(stack, world.rogue.folder, 30)
        (flooder := threading.Thread(target=flood)).start()
        stack.callback(flooder.join)
        stack.callback(over.set)
        yield


@fault("rogue", needs="agent arbiter")
def tenant_opens_thousands_of_connections(world: World, judge: Judge) -> Course:
    with contextlib.ExitStack() as stack:
        rogue.crowd(stack, world.rogue.folder, 2000)
        yield
