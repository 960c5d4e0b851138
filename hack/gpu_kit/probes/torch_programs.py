"""PyTorch programs with random weights. They know nothing of fairslice."""
# mypy: disable-error-code="import-not-found"

from collections.abc import Callable
from typing import Any

from hack.gpu_kit.probes.pace import Unit

DEVICE = "cuda"
HEADS = 8


def transformer(layers: int, width: int) -> tuple[Callable[[Any], Any], list[Any]]:
    """The forward pass of a stack of causal transformer blocks, and their parameters."""
    import torch

    torch.manual_seed(0)
    functional = torch.nn.functional
    shapes = ((width, 3 * width), (width, width), (width, 4 * width), (4 * width, width))
    blocks = [[torch.nn.Linear(*shape, device=DEVICE) for shape in shapes] for _ in range(layers)]

    def forward(tokens: Any) -> Any:
        for attend, mix, widen, narrow in blocks:
            heads = attend(functional.layer_norm(tokens, (width,))).unflatten(2, (3, HEADS, -1))
            query, key, value = heads.permute(2, 0, 3, 1, 4).unbind(0)
            attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            tokens = tokens + mix(attended.transpose(1, 2).flatten(2))
            tokens = tokens + narrow(functional.gelu(widen(functional.layer_norm(tokens, (width,)))))
        return tokens

    return forward, [parameter for block in blocks for layer in block for parameter in layer.parameters()]


def decode() -> Unit:
    """A small LLaMA generates eight tokens, eagerly."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    configuration = LlamaConfig(
        vocab_size=8192, hidden_size=512, intermediate_size=1408, num_hidden_layers=8, num_attention_heads=8
    )
    with torch.device(DEVICE):
        model = LlamaForCausalLM(configuration).eval()
    prompt = torch.arange(3, 19, device=DEVICE).unsqueeze(0)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()


def graphs() -> Unit:
    """Replays a captured forward pass twenty times, and returns a sum of its result."""
    import torch

    torch.set_grad_enabled(False)
    forward, _ = transformer(8, 512)
    tokens, graph, side = torch.randn(1, 16, 512, device=DEVICE), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    # A capture must be warmed up on a stream other than the default one.
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(3):
            forward(tokens)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = forward(tokens)

    # The graph holds only the addresses of its inputs, so this keeps them alive.
    def unit(_inputs: object = (forward, tokens)) -> object:
        result.zero_()
        for _ in range(20):
            graph.replay()
        return result.abs().sum().item()

    return unit


def compiled() -> Unit:
    """One block, compiled to Triton kernels at its first call."""
    import torch

    torch.set_grad_enabled(False)
    forward = torch.compile(transformer(1, 512)[0], fullgraph=True)
    tokens = torch.randn(4, 128, 512, device=DEVICE)

    def unit() -> object:
        for _ in range(20):
            result = forward(tokens)
        return result.sum().item()

    return unit


def trainer() -> Unit:
    """In 32-bit floats, so that the GPU and not Python sets the pace."""
    import torch

    forward, parameters = transformer(2, 1024)
    optimizer = torch.optim.SGD(parameters, lr=0.01)
    tokens, targets = torch.randn(2, 16, 256, 1024, device=DEVICE).unbind(0)

    def unit() -> object:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(forward(tokens), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return unit


def eager() -> Unit:
    """A forward pass whose kernels are shorter than their launches."""
    import torch

    torch.set_grad_enabled(False)
    forward, tokens = transformer(8, 512)[0], torch.randn(1, 16, 512, device=DEVICE)
    return lambda: forward(tokens).sum().item()


def products() -> Unit:
    """Two long kernels."""
    import torch

    matrix = torch.randn(8192, 8192, device=DEVICE)
    return lambda: (matrix @ matrix @ matrix)[0, 0].item()


def work_s(unit: Unit, units: int = 5) -> float:
    """The seconds for which a unit's kernels run, by the profiler."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(units):
            unit()
    on_card = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return float(sum(event.device_time for event in on_card)) / 1e6 / units


def server() -> Unit:
    import torch

    torch.set_grad_enabled(False)
    forward, _ = transformer(4, 512)
    request = torch.randn(1, 128, 512)
    return lambda: forward(request.to(DEVICE)).cpu()


def library_calls() -> dict[str, Unit]:
    """A small call into each library that launches kernels."""
    import torch

    matrix = torch.randn(256, 256, device=DEVICE)
    images, filters = torch.randn(4, 32, 32, 32, device=DEVICE), torch.randn(32, 32, 3, 3, device=DEVICE)
    return {
        "PyTorch": lambda: matrix + 1,
        "cuBLAS": lambda: matrix @ matrix,
        "cuDNN": lambda: torch.nn.functional.conv2d(images, filters),
        "cuFFT": lambda: torch.fft.rfft(matrix),
    }
