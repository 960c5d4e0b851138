"""Seeded bad input. Most of it is nearly right, so that it gets past the first check and into the logic."""

import struct
from random import Random

MESSAGE = struct.Struct("=BBHIqq")  # `struct message` in protocol.h
VERSION = 1
HELLO, REPORT, ORDER, ALIVE, OBSERVED, REFUSED = range(1, 7)

_EDGES = (0, 1, -1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63))
_WORDS = (b"\n", b" ", b"-", b"0", b"9" * 30, b"%s%n", b"\xff", b"A" * 100)


def number(chance: Random) -> int:
    """A signed 64-bit number: an edge, a plausible time or size, or any."""
    return chance.choice([chance.choice(_EDGES), chance.randrange(10**7), chance.randrange(-(2**63), 2**63)])


def message(chance: Random, kinds: list[int], serial: int, malformed_part: float) -> bytes:
    state = (
        chance.randrange(2**16) if chance.random() < 0.1 else chance.randrange(8) | chance.choice([0, 0x100])
    )
    serial = serial if chance.random() < 0.8 else number(chance) % 2**32
    sound = MESSAGE.pack(VERSION, chance.choice(kinds), state, serial, number(chance), number(chance))
    return mutated(chance, sound) if chance.random() < malformed_part else sound


def mutated(chance: Random, sound: bytes) -> bytes:
    """Replaces a few spans with nothing, noise, an awkward word, or another part of the input."""
    data = bytearray(sound)
    for _ in range(chance.randint(1, 3)):
        start, source = chance.randint(0, len(data)), chance.randint(0, len(data))
        copy = data[source : source + chance.randrange(200)]
        filling = chance.choice([b"", chance.randbytes(chance.randint(1, 4)), chance.choice(_WORDS), copy])
        data[start : start + chance.choice([0, 0, 1, 4, 40])] = filling
    return bytes(data)
