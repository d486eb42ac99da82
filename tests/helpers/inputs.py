"""Seeded tensors, and the memory layouts to put them in."""

import math

import torch

PEAKED = 16  # the standard deviation of peaked scores

# name: (the (B, H, S, D) axes from outermost to innermost, the unused elements after each axis, the storage offset)
_LAYOUTS = {
    "contiguous": ("bhsd", {}, 0),
    "sequence_major": ("bshd", {}, 0),
    "sequence_first": ("sbhd", {}, 0),
    "padded": ("bhsd", {"h": 1, "s": 5, "d": 8}, 64),
    "transposed": ("bhds", {}, 0),
    "odd_rows": ("bhsd", {"d": 1}, 0),
    "heads_innermost": ("bsdh", {"h": 1}, 0),
    "offset_1": ("bhsd", {}, 1),
    "offset_2": ("bshd", {}, 2),
    "offset_3": ("bhsd", {"s": 1}, 3),
}
_BROADCAST_AXES = {"same_batches": 0, "same_heads": 1, "same_rows": 2}
WRITABLE_LAYOUTS = [*_LAYOUTS, "aligned_rows"]
_TAIL = 4096


def normal(*shape, dtype=torch.bfloat16, device="cpu", seed=0, std=1):
    """Small tensors hold the same values on every device, so that a GPU failure can be studied on a CPU."""
    if math.prod(shape) <= 2**20:
        return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * std).to(device).to(dtype)
    generator = torch.Generator(device).manual_seed(seed)
    return torch.empty(shape, dtype=dtype, device=device).normal_(std=std, generator=generator)


def make_qkv(target, shape, *, keys=None, kv_heads=None, value_dim=None, dtype=torch.bfloat16, score_std=1, seed=0):
    """Query (of `shape`), key and value, whose scores at the default scale have the given spread."""
    batch, heads, queries, head_dim = shape
    kv_shape = (batch, kv_heads or heads, queries if keys is None else keys)
    options = {"dtype": dtype, "device": target.device}
    return (
        normal(*shape, **options, seed=3 * seed + 1, std=math.sqrt(score_std)),
        normal(*kv_shape, head_dim, **options, seed=3 * seed + 2, std=math.sqrt(score_std)),
        normal(*kv_shape, value_dim or head_dim, **options, seed=3 * seed + 3),
    )


def make_tangents(*tensors):
    """Each with the spread of its tensor."""
    return [
        normal(*each.shape, dtype=each.dtype, device=each.device, seed=2**30 + index, std=float(each.float().std()))
        for index, each in enumerate(tensors)
    ]


def make_grad_out(query, value):
    return normal(*query.shape[:-1], value.shape[-1], dtype=query.dtype, device=query.device, seed=2**31 - 1)


def make_grad_lse(grad_out):
    batch, heads, queries = grad_out.shape[:3]
    return normal(batch, queries, heads, dtype=torch.float32, device=grad_out.device, seed=2**31 - 2).mT


def small_integers(tensor):
    """Values whose products and sums are exact in fp32, in whatever order they are added."""
    return (2 * tensor).round()


def in_layout(tensor, layout, fill=math.nan):
    """The 4-D tensor as a view of storage that holds `fill` everywhere else. A same_* layout repeats one slice."""
    if layout in _BROADCAST_AXES:
        return in_layout(tensor.narrow(_BROADCAST_AXES[layout], 0, 1), "contiguous", fill).expand(tensor.shape)
    if layout == "aligned_rows":  # rows that a kernel can address in place, whatever the head dim
        order, gaps, offset = "bshd", {"d": 8 - tensor.shape[-1] % 8}, 8
    else:
        order, gaps, offset = _LAYOUTS[layout]
    sizes, strides, extent = dict(zip("bhsd", tensor.shape, strict=True)), {}, 1
    for axis in reversed(order):
        strides[axis] = extent
        extent *= sizes[axis] + gaps.get(axis, 0)
    storage = tensor.new_full((offset + extent + _TAIL,), fill)
    return storage.as_strided(tensor.shape, [strides[axis] for axis in "bhsd"], offset).copy_(tensor)


def as_fused_projection(*tensors):
    """The tensors as slices of one (B, S, features) buffer, the way a fused QKV projection returns them."""
    widths = [tensor.shape[1] * tensor.shape[3] for tensor in tensors]
    tokens = max(tensor.shape[2] for tensor in tensors)
    buffer = tensors[0].new_full((tensors[0].shape[0], tokens, sum(widths)), math.nan)
    return [
        part[:, : tensor.shape[2]].unflatten(-1, (tensor.shape[1], tensor.shape[3])).transpose(1, 2).copy_(tensor)
        for tensor, part in zip(tensors, buffer.split(widths, -1), strict=True)
    ]
