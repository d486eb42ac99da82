"""Masks with the structure that real ones have, in every form that the call takes."""

import math
from dataclasses import dataclass

import torch
from inputs import in_layout, normal

PATTERNS = ("random", "right padding", "left padding", "documents", "tiles", "specks", "all", "none")
# kind: (whether a kept score gets a random bias, what a hidden one gets)
KINDS = {
    "bool": None,
    "-inf": (False, "-inf"),
    "min": (False, "min"),
    "bias": (True, "-inf"),
    "bias+min": (True, "min"),
}
LAYOUTS = (
    "contiguous",
    "aligned_rows",
    "transposed",
    "odd_rows",
    "heads_innermost",
    "offset_1",
    "offset_3",
    "expanded",
)


@dataclass(frozen=True)
class Mask:
    pattern: str = "tiles"
    kind: str = "bool"
    axes: str = "bhqk"  # along which it varies
    rank: int = 4  # lower drops leading dimensions, as far as they are 1
    layout: str = "contiguous"
    fp32: bool = False  # otherwise a float mask has the query's dtype
    grad: bool = False

    def shape(self, sizes):
        return [size if axis in self.axes else 1 for axis, size in zip("bhqk", sizes, strict=True)]

    def kept(self, sizes, seed):
        """Which scores stay, on the CPU. With a few hundred tokens there are empty, full and partial tiles."""
        shape = batch, heads, queries, keys = self.shape(sizes)
        generator = torch.Generator().manual_seed(seed)

        def draw(limit, *size):
            return torch.randint(limit, size, generator=generator, dtype=torch.int16)

        query, key = torch.arange(queries)[:, None], torch.arange(keys)
        causal = key <= query + (keys - queries) if queries > 1 else True
        if self.pattern == "random":
            kept = draw(3, *shape) > 0
        elif self.pattern == "right padding":
            kept = key <= draw(keys, batch, heads, 1, 1)
        elif self.pattern == "left padding":
            kept = (key >= draw(keys, batch, heads, 1, 1)) & causal
        elif self.pattern == "documents":
            cuts = draw(keys, 2, batch, heads, 1, 1)
            kept = ((key >= cuts) == (query + (keys - queries) >= cuts)).all(0) & causal
        elif self.pattern in ("all", "none"):
            kept = torch.tensor(self.pattern == "all")
        else:
            # Down each diagonal: full, empty and partial tiles in turn, so that all three occur in any row or column.
            state = (query // 128 + key // 128 + draw(3, batch, heads, 1, 1)) % 3
            if self.pattern == "tiles":
                kept = (state == 0) | ((state == 2) & (draw(2, *shape) > 0))
            else:  # every tile is one element short of full or empty
                spot = draw(128, 2, batch, heads, 1, 1)
                speck = (query % 128 == spot[0] % queries) & (key % 128 == spot[1] % keys)
                kept = (state != 1) ^ speck
        return kept.expand(shape)

    def tensor(self, sizes, dtype, device, seed):
        mask = self.kept(sizes, seed).to(device)
        if self.kind != "bool":
            (biased, hidden), dtype = KINDS[self.kind], torch.float32 if self.fp32 else dtype
            bias = normal(*mask.shape, dtype=dtype, device=device, seed=seed) if biased else mask.to(dtype) * 0
            mask = bias.masked_fill(~mask, -math.inf if hidden == "-inf" else torch.finfo(dtype).min)
        if self.layout == "expanded":
            return mask.contiguous().expand(sizes)
        mask = in_layout(mask, self.layout, fill=True if self.kind == "bool" else math.nan)
        while mask.dim() > self.rank and mask.shape[0] == 1:
            mask = mask[0]
        return mask
