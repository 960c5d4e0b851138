"""A small transformer in tinygrad: `train` takes steps, `decode` makes tokens, `fill` runs out of memory, and
`notebook` runs cells.

tinygrad reads its own settings from the environment: DEV=CUDA, and JIT=2 to do without CUDA graphs.
"""

import ctypes
import itertools
import sys
import time
from collections.abc import Callable

from tinygrad import Context, Tensor, TinyJit, UOp, Variable, nn

from hack.bench.programs.steps import fill, repeat
from hack.harness import notebook

LAYERS, WIDTH, HEADS, VOCABULARY = 4, 512, 8, 2048
BATCH, CONTEXT = 16, 256
JIT_WARM_UP = 3  # TinyJit runs a function once, records it the second time, and replays it from then on


class Layer:
    def __init__(self) -> None:
        self.norms = [nn.RMSNorm(WIDTH) for _ in range(2)]
        self.query, self.key, self.value, self.mix, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6)
        )

    def __call__(self, x: Tensor, cache: Tensor | None, position: UOp | int) -> Tensor:
        normal = self.norms[0](x)
        query, key, value = (
            part(normal).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.query, self.key, self.value)
        )
        if cache is not None:
            cache[:, :, :, position : position + 1].assign(key.stack(value)).realize()
            key, value = (cache[half, :, :, : position + 1] for half in range(2))
        attended = query.scaled_dot_product_attention(key, value, is_causal=cache is None)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return (x + self.down(self.up(self.norms[1](x)).relu())).contiguous()


class Transformer:
    def __init__(self) -> None:
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = [Layer() for _ in range(LAYERS)]
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        for weights in nn.state.get_parameters(self):
            weights.realize()

    def __call__(self, tokens: Tensor, caches: list[Tensor] | None = None, position: UOp | int = 0) -> Tensor:
        x = self.embedding(tokens)
        for layer, cache in zip(self.layers, caches or [None] * LAYERS, strict=True):
            x = layer(x, cache, position)
        return self.head(x)


def train() -> None:
    model = Transformer()
    optimizer = nn.optim.SGD(nn.state.get_parameters(model), lr=0.01)
    text = Tensor.randint(BATCH, CONTEXT + 1, high=VOCABULARY).realize()

    def learn(tokens: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(tokens[:, :-1]).sparse_categorical_crossentropy(tokens[:, 1:]).backward()
        return loss.realize(*optimizer.schedule_step())

    step = TinyJit(learn)
    with Context(TRAINING=1):
        repeat(lambda: step(text).item(), JIT_WARM_UP)


def decode() -> None:
    model = Transformer()
    caches = [
        Tensor.zeros(2, 1, HEADS, CONTEXT, WIDTH // HEADS).contiguous().realize() for _ in range(LAYERS)
    ]
    token = Tensor([[0]]).contiguous().realize()
    positions = itertools.cycle(range(1, CONTEXT))

    def predict(position: UOp) -> Tensor:
        return token.assign(model(token, caches, position).argmax(-1)).realize()

    step = TinyJit(predict)
    repeat(lambda: step(Variable("position", 1, CONTEXT - 1).bind(next(positions))).item(), JIT_WARM_UP)


def fill_memory() -> None:
    fill(lambda: Tensor.ones(16 << 20).contiguous().realize(), MemoryError)
    sys.stdin.read()


class Notebook:
    """As `hack.harness.notebook.Notebook`. tinygrad's copies move no bytes on the simulated GPU, so the
    driver writes and reads the samples in its tensors."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._weights = Tensor.ones(2048, 2048).contiguous().realize()
        self._samples = notebook.Notebook.__new__(notebook.Notebook)
        self._samples.library, self._samples.blocks = ctypes.CDLL("libcuda.so.1"), {}

    def take(self, size_mib: int) -> bool:
        try:
            for _ in range(size_mib // 256):
                self._tensors.append(Tensor.ones(64 << 20).contiguous().realize())
                self._samples.mark(self._tensors[-1].uop.base.buffer._buf.value)
        except MemoryError:
            return False
        return True

    def drop(self) -> None:
        self._tensors, self._samples.blocks = [], {}

    def intact(self) -> bool:
        return self._samples.intact()

    def work(self, seconds: float) -> float:
        until_s = time.monotonic() + seconds
        while (self._weights @ self._weights).sum().item() is not None and time.monotonic() < until_s:
            time.sleep(0.2)
        return 0


if __name__ == "__main__":
    tasks: dict[str, Callable[[], None]] = {
        "train": train,
        "decode": decode,
        "fill": fill_memory,
        "notebook": lambda: notebook.serve(Notebook()),
    }
    tasks[sys.argv[1]]()
