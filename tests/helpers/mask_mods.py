"""Masks as researchers write them: seeded `mask_mod` functions, and intervals."""

import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask, create_mask, or_masks

import attnmux


def _draw_term(generator, sizes, device):
    batch, heads, queries, keys = sizes
    longest = max(queries, keys)
    span, shift = generator.randint(1, longest), generator.randint(-longest // 4, longest // 4)
    cuts = torch.tensor([[generator.randrange(longest) for _ in range(3)] for _ in range(batch)], device=device)
    document = (torch.arange(longest, device=device)[:, None] >= cuts[:, None]).sum(-1)
    reach = torch.tensor([generator.randrange(longest) for _ in range(heads)], device=device)
    width = generator.randint(2, 40)
    return generator.choice(
        [
            lambda b, h, q, k: k <= q + shift,
            lambda b, h, q, k: k < span,
            lambda b, h, q, k: (q - k).abs() <= reach[h],
            lambda b, h, q, k: document[b, q] == document[b, k],
            lambda b, h, q, k: q // span >= k // span,
            lambda b, h, q, k: ((q % width - k % width).abs() < 3) & ((q // width - k // width).abs() < 4),
            lambda b, h, q, k: (q * 7 + k * 13 + b + 2 * h) % width == 0,
        ]
    )


def draw_mask_mod(generator, sizes, device):
    """For (batch, heads, queries, keys) of at most these sizes."""
    mask_mod = _draw_term(generator, sizes, device)
    for _ in range(generator.randint(0, 2)):
        mask_mod = generator.choice([and_masks, or_masks])(mask_mod, _draw_term(generator, sizes, device))
    return mask_mod


def _draw_planes(generator, sizes):
    return [generator.choice([1, size]) for size in sizes[:2]]


def draw_blocks(generator, sizes, device):
    """A TileMask from a BlockMask of any block size, and the bool mask that it stands for."""
    shape, mask_mod = (*_draw_planes(generator, sizes), *sizes[2:]), draw_mask_mod(generator, sizes, device)
    block_size = tuple(generator.choice([128, 128, 256, 64, 48, 7]) for _ in range(2))
    blocks = create_block_mask(mask_mod, *shape, device, BLOCK_SIZE=block_size)
    return attnmux.prepare_mask(blocks), create_mask(mask_mod, *shape, device)


def draw_tensor(generator, sizes, device):
    dense = create_mask(draw_mask_mod(generator, sizes, device), *_draw_planes(generator, sizes), *sizes[2:], device)
    return attnmux.prepare_mask(dense), dense


def draw_intervals(generator, sizes, device):
    """Each edge is constant, follows the query, steps like a document's or is noise. Some lie outside the keys."""
    planes, (queries, keys) = _draw_planes(generator, sizes), sizes[2:]
    noise = torch.Generator().manual_seed(generator.randrange(2**16))
    query = torch.arange(queries)

    def edge(low, high):
        shift = torch.randint(low, high, (*planes, 1), generator=noise).expand(*planes, queries)
        step, jitter = generator.randint(1, queries), torch.randint(-9, 9, shift.shape, generator=noise)
        return generator.choice([shift + keys // 2, shift + query, shift + query // step * step, shift + jitter])

    runs = generator.choice([1, 2])
    starts, ends = (torch.stack([edge(*span) for _ in range(runs)], -1) for span in ((-keys, 9), (-9, keys)))
    key = torch.arange(keys)
    dense = ((starts[..., None] <= key) & (key < ends[..., None])).any(-2)
    return attnmux.TileMask.from_intervals(starts.to(device), ends.to(device), keys), dense.to(device)


DRAWS = {"blocks": draw_blocks, "tensor": draw_tensor, "intervals": draw_intervals}
