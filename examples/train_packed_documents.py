"""Train a small byte-level model on documents that are packed end to end, with a `mask_mod` to keep them apart."""

import argparse
import itertools
import random
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask

import attnmux

BYTE_VALUES, HEADS, HEAD_DIM, LAYERS = 256, 2, 64, 2
WIDTH = HEADS * HEAD_DIM
IGNORED = -100


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, hidden: Tensor, mask: attnmux.TileMask) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        slopes = torch.logspace(-1, -4, HEADS, base=2, device=hidden.device)  # ALiBi, so no positions need restarting
        attended = attnmux.scaled_dot_product_attention(query, key, value, mask, alibi_slopes=slopes)
        hidden = hidden + attended.transpose(1, 2).flatten(2)
        return hidden + self.mlp(hidden)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTE_VALUES))

    def forward(self, tokens: Tensor, document: Tensor) -> Tensor:
        """Both are (batch, length): each byte, and the number of the document that it is from."""

        def earlier_in_document(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (document[batch, query] == document[batch, key])

        rows, length = tokens.shape
        blocks = create_block_mask(earlier_in_document, rows, None, length, length, tokens.device)
        mask = attnmux.prepare_mask(blocks)  # once, for every layer and both passes
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return self.head(hidden)


def packed_bytes() -> Iterator[tuple[int, int]]:
    """The paragraphs of Python's language reference, shuffled and end to end: each byte with its paragraph's number."""
    paragraphs = [each.encode() for each in "\n\n".join(topics.values()).split("\n\n")]
    generator = random.Random(0)
    for number in itertools.count():
        yield from ((byte, number) for byte in generator.choice(paragraphs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to train")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--length", type=int, default=1024, help="bytes in each of a step's two rows")
    options = parser.parse_args()
    if options.length < 2:
        parser.error(f"--length is {options.length}; expected 2 or more")

    torch.manual_seed(0)
    device, stream = torch.device(options.device), packed_bytes()
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with attnmux.record() as calls:
        for step in range(1, options.steps + 1):
            pairs = torch.tensor([*itertools.islice(stream, 2 * options.length)], device=device)
            tokens, document = pairs.view(2, -1, 2).unbind(-1)
            labels = tokens[:, 1:].masked_fill(document.diff() != 0, IGNORED)  # no document predicts the next one
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = F.cross_entropy(model(tokens, document)[:, :-1].flatten(0, 1), labels.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == 1 or step % 10 == 0:
                print(f"step {step:4}  loss {loss.item():.4f}")
    print("served by: " + ", ".join(f"{backend} ({count} calls)" for backend, count in calls.items()))


if __name__ == "__main__":
    main()
