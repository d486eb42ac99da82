"""Train a small byte-level GPT with attnmux.

With --compare it trains twice from one seed, with attnmux and with torch's own attention, and prints both loss curves.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

import attnmux

Attention = Callable[..., Tensor]

BYTE_VALUES = 256
HEAD_DIM = 64
LEARNING_RATE = 1e-3
WARMUP_STEPS = 20


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        # Three (batch, heads, tokens, HEAD_DIM) views of one projection.
        query, key, value = self.qkv(hidden).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        attended = self.attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self, layers: int, heads: int, context: int, attention: Attention) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.embedding = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, attention) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens) + self.positions))


def learning_rate_share(step: int, steps: int) -> float:
    return min((step + 1) / WARMUP_STEPS, 1) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def train(attention: Attention, text: bytes, options: argparse.Namespace) -> list[float]:
    """Return each step's loss. The seed fixes the weights and the batches."""
    device = torch.device(options.device)
    torch.manual_seed(options.seed)
    model = GPT(options.layers, options.heads, options.context, attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate_share(step, options.steps))
    passages = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, options.context + 1, 1)
    losses = []
    for _ in trange(options.steps, leave=False, disable=None):
        batch = passages[torch.randint(len(passages), (options.batch,))].to(device).long()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def print_curves(curves: dict[str, list[float]], steps: int) -> None:
    print("step" + "".join(f"{name:>10}" for name in curves))
    for step in sorted({1, *range(10, steps, 10), steps}):
        print(f"{step:4}" + "".join(f"{curve[step - 1]:10.4f}" for curve in curves.values()))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:  # a torch built without CUDA raises the first
        raise argparse.ArgumentTypeError(f"cannot use {name}: {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a text file; without one, Python's own language reference")
    parser.add_argument("--compare", action="store_true", help="train again with torch's attention")
    best_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=usable_device, default=best_device, help="where to train")
    parser.add_argument("--steps", type=positive, default=200, help="optimizer steps")
    parser.add_argument("--batch", type=positive, default=8, help="passages in a step")
    parser.add_argument("--context", type=positive, default=256, help="bytes in a passage")
    parser.add_argument("--layers", type=positive, default=2, help="transformer blocks")
    parser.add_argument("--heads", type=positive, default=4, help=f"attention heads, each {HEAD_DIM} wide")
    parser.add_argument("--seed", type=int, default=0, help="fixes the weights and the batches")
    options = parser.parse_args()
    try:
        text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(text) <= options.context:
        parser.error(f"the text has {len(text)} bytes; --context {options.context} needs {options.context + 1}")

    with attnmux.record() as calls:
        curves = {"attnmux": train(attnmux.scaled_dot_product_attention, text, options)}
    if options.compare:
        curves["torch"] = train(F.scaled_dot_product_attention, text, options)
    print_curves(curves, options.steps)
    if options.compare:
        gaps = (torch.tensor(curves["attnmux"]) - torch.tensor(curves["torch"])).abs()
        print(f"largest gap: {gaps.max():.4f}, at step {gaps.argmax() + 1}")
    print("served by: " + ", ".join(f"{backend} ({count} calls)" for backend, count in calls.items()))


if __name__ == "__main__":
    main()
