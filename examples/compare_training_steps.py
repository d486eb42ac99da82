"""Time whole training steps with and without attnmux: a Llama-style model on left-padded batches, and a BERT.

The models have random weights, and call torch's attention with the masks that transformers would give it.
"""

import argparse
import contextlib
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import attnmux

IGNORED = -100
DROPOUT = 0.1


class Size(NamedTuple):
    batch: int
    length: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int


# Half the layers of Llama 3.2 1B, and BERT base.
FULL_SIZES = Size(4, 4096, 8, 2048, 32, 8, 8192, 32000), Size(64, 512, 12, 768, 12, 12, 3072, 30528)
TINY_SIZES = Size(2, 48, 2, 64, 4, 2, 64, 128), Size(2, 48, 2, 64, 4, 4, 64, 128)

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def by_head(hidden: Tensor, heads: int) -> Tensor:
    return hidden.unflatten(-1, (heads, -1)).transpose(1, 2)


def token_mask(size: Size) -> Tensor:
    """Right-padded rows, whose lengths go evenly from the whole to half of it."""
    return torch.arange(size.length) < torch.linspace(size.length, size.length / 2, size.batch)[:, None]


class LlamaLayer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads, size.kv_heads, size.kv_heads
        self.norms = nn.ModuleList(nn.RMSNorm(size.width) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(size.width, size.width // size.heads * n, bias=False) for n in self.heads)
        self.projection = nn.Linear(size.width, size.width, bias=False)
        self.gate, self.up = (nn.Linear(size.width, size.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> Tensor:
        normed = self.norms[0](hidden)
        query, key, value = (by_head(linear(normed), n) for linear, n in zip(self.qkv, self.heads, strict=True))
        query, key = (each * cos + torch.cat(each.chunk(2, -1)[::-1], -1) * sin for each in (query, key))
        hidden = hidden + self.projection(attention(query, key, value).transpose(1, 2).flatten(2))
        normed = self.norms[1](hidden)
        return hidden + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Holds its one batch. With `direct` it calls attnmux as attn_implementation="attnmux" does."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.ModuleList(LlamaLayer(size) for _ in range(size.layers))
        self.head = nn.Sequential(nn.RMSNorm(size.width), nn.Linear(size.width, size.vocabulary, bias=False))
        self.ids, self.real = torch.randint(size.vocabulary, (size.batch, size.length)), token_mask(size).flip(1)
        self.labels = self.ids.roll(-1, 1).masked_fill(~self.real, IGNORED)
        frequencies = 500000 ** -(torch.arange(0, 1, 2 * size.heads / size.width))
        angles = torch.outer(torch.arange(size.length), frequencies)
        self.register_buffer("cos", torch.cat((angles.cos(), angles.cos()), -1))
        self.register_buffer("sin", torch.cat((-angles.sin(), angles.sin()), -1))

    def attention(self, direct: bool) -> Attention:
        padding = self.real[:, None, None]
        if direct:
            return lambda *qkv: attnmux.scaled_dot_product_attention(*qkv, padding, is_causal=True, enable_gqa=True)
        positions = torch.arange(padding.shape[-1], device=padding.device)
        # Padding sees itself, because not all of torch's kernels take a row with no key.
        mask = (padding & (positions <= positions[:, None])) | (positions == positions[:, None])

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            group = query.shape[1] // key.shape[1]
            key, value = (each[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for each in (key, value))
            return F.scaled_dot_product_attention(query, key, value, mask)

        return attend

    def forward(self, direct: bool) -> Tensor:
        hidden, attention = self.embedding(self.ids), self.attention(direct)
        for layer in self.layers:
            hidden = layer(hidden, self.cos, self.sin, attention)
        return F.cross_entropy(self.head(hidden).flatten(0, 1).float(), self.labels.flatten())


class BertLayer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.qkv = nn.ModuleList(nn.Linear(size.width, size.width) for _ in range(3))
        self.projection = nn.Sequential(nn.Linear(size.width, size.width), nn.Dropout(DROPOUT))
        self.mlp = nn.Sequential(
            nn.Linear(size.width, size.hidden), nn.GELU(), nn.Linear(size.hidden, size.width), nn.Dropout(DROPOUT)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(size.width) for _ in range(2))

    def forward(self, hidden: Tensor, mask: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        attended = attention(*(by_head(linear(hidden), self.heads) for linear in self.qkv), mask, DROPOUT)
        hidden = self.norms[0](hidden + self.projection(attended.transpose(1, 2).flatten(2)))
        return self.norms[1](hidden + self.mlp(hidden))


class Bert(nn.Module):
    """Holds its one batch, and predicts every seventh token."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Parameter(torch.randn(size.length, size.width))
        self.layers = nn.ModuleList(BertLayer(size) for _ in range(size.layers))
        self.head = nn.Linear(size.width, size.vocabulary)
        self.ids, self.real = torch.randint(size.vocabulary, (size.batch, size.length)), token_mask(size)
        self.labels = torch.randint_like(self.ids, size.vocabulary).masked_fill(~self.real, IGNORED)[:, ::7]

    def forward(self, direct: bool) -> Tensor:
        hidden = self.embedding(self.ids) + self.positions
        attention = attnmux.scaled_dot_product_attention if direct else F.scaled_dot_product_attention
        for layer in self.layers:
            hidden = layer(hidden, self.real[:, None, None], attention)
        return F.cross_entropy(self.head(hidden[:, ::7]).flatten(0, 1).float(), self.labels.flatten())


# Each contender's context, and whether the model calls attnmux itself.
CONTENDERS: dict[str, tuple[Callable[[], Any], bool]] = {
    "torch": (contextlib.nullcontext, False),
    "attnmux.activate()": (attnmux.activate, False),
    "attnmux, direct": (contextlib.nullcontext, True),
}


def compare(name: str, model: nn.Module, device: torch.device, rounds: int) -> list[tuple[str, ...]]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def step(contender: str) -> tuple[float, float]:
        context, direct = CONTENDERS[contender]
        with context():
            synchronize()
            start = time.perf_counter()
            loss = model(direct)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            synchronize()
            return time.perf_counter() - start, loss.item()

    # The warm-up steps leave the weights as they are, so their losses can be compared.
    losses, backends = {}, {}
    for contender in CONTENDERS:
        with attnmux.record() as calls:
            losses[contender] = step(contender)[1]
        backends[contender] = ", ".join(f"{count} x {backend}" for backend, count in calls.items()) or "-"
    optimizer.param_groups[0]["lr"] = 1e-5
    times: dict[str, list[float]] = {contender: [] for contender in CONTENDERS}
    for _ in range(rounds):
        for contender in random.sample(list(CONTENDERS), len(CONTENDERS)):
            times[contender].append(step(contender)[0] * 1e3)

    baseline = statistics.median(times["torch"])
    return [
        (
            name,
            contender,
            backends[contender],
            f"{losses[contender]:.4f}",
            f"{statistics.median(each):.1f}",
            f"{min(each):.1f} to {max(each):.1f}",
            f"{baseline / statistics.median(each):.2f}",
        )
        for contender, each in times.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny models on the CPU; the full ones need a 40 GB GPU")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each contender (default: 5)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("torch sees no GPU; pass --tiny to run on the CPU")
    device, dtype = (torch.device("cpu"), torch.float32) if arguments.tiny else (torch.device("cuda"), torch.bfloat16)
    hardware = "CPU" if arguments.tiny else torch.cuda.get_device_name()
    print(f"{hardware}, torch {torch.__version__}, {dtype}: forward, backward and AdamW")

    random.seed(0)
    torch.manual_seed(0)
    table = [("model", "attention", "backend", "first loss", "median ms", "range", "speed-up")]
    for kind, size in zip((Llama, Bert), TINY_SIZES if arguments.tiny else FULL_SIZES, strict=True):
        print(f"{kind.__name__}: {', '.join(f'{name} {value}' for name, value in size._asdict().items())}", flush=True)
        with device:
            model = kind(size).to(dtype)
        table += compare(kind.__name__, model, device, arguments.rounds)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table), sep="\n")


if __name__ == "__main__":
    main()
