"""What a call may read and write: views, unused memory, out=, and offsets too large for 32 bits."""

import fcntl
import math
import mmap
import tempfile

import pytest
import torch
from checks import assert_same_bits, check, check_forward, check_out
from inputs import WRITABLE_LAYOUTS, in_layout, make_grad_out, make_qkv, normal
from targets import on_every_target, on_fused_targets, on_gpu_targets

from attnmux._accuracy import Sample


@pytest.fixture
def gigabytes(target, tmp_path_factory):
    """Let parallel workers take turns at the cases that fill much of the GPU."""
    if target.device == "cpu":
        yield
        return
    if torch.cuda.get_device_properties(0).total_memory < 32 * 2**30:
        pytest.skip("needs a GPU with 32 GiB of memory")
    with open(tmp_path_factory.getbasetemp().parent / "gigabytes.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


def vast_storage(device):
    """Over 2^32 bf16 elements. On the CPU they lie in a sparse file, so only the pages in use cost memory."""
    elements = 2**32 + 2**22
    if device != "cpu":
        return torch.full((elements,), math.nan, dtype=torch.bfloat16, device=device)
    with tempfile.TemporaryFile() as file:
        file.truncate(2 * elements)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.bfloat16)


def spread_out(storage, tensors, axis):
    """Copy 4-D tensors into the storage so that each one's last index along the axis lies past element 2^32."""
    views, offset = [], 0
    for tensor in tensors:
        strides = list(tensor.select(axis, 0).contiguous().stride())
        strides.insert(axis, 64 * math.ceil(2**32 / 64 / (tensor.shape[axis] - 1)))
        views.append(storage.as_strided(tensor.shape, strides, offset).copy_(tensor))
        offset += tensor.numel() // tensor.shape[axis]
    return views


@on_every_target
@pytest.mark.usefixtures("gigabytes")
def test_offsets_past_32_bits(target):
    storage = vast_storage(target.device)
    query, key, value = make_qkv(target, (2, 3, 200, 64))
    tensors = [query, key, value, make_grad_out(query, value), torch.full_like(query, math.nan)]
    for axis in range(3):
        *qkv, grad_out, out = spread_out(storage, tensors, axis)
        check(target, *qkv, grad_out=grad_out, is_causal=True)
        check_forward(target, *qkv, out=out)
    (bias,) = spread_out(storage, [normal(2, 3, 200, 200, device=target.device)], axis=2)
    check(target, query, key, value, attn_mask=bias)


@on_gpu_targets
@pytest.mark.usefixtures("gigabytes")
def test_packed_tokens_past_32_bits(target):
    # Also, no memory lies before a fresh allocation this large, so a kernel that steps back from its start faults.
    query, key, value = make_qkv(target, (1, 3, 200, 64))
    *qkv, grad_out = spread_out(vast_storage(target.device), [query, key, value, make_grad_out(query, value)], axis=2)
    offsets = torch.tensor([0, 3, 70, 200], device=target.device)
    check(target, *qkv, grad_out=grad_out, cu_seqlens_q=offsets, cu_seqlens_k=offsets, is_causal=True)


@on_gpu_targets
@pytest.mark.usefixtures("gigabytes")
def test_full_bias_over_73728_tokens(target):
    query, key, value = make_qkv(target, (1, 1, 73728, 64))
    bias = normal(1, 1, 73728, 73728, device=target.device)
    check_forward(target, query, key, value, attn_mask=bias, sample=Sample([0], [0], range(73600, 73728), [0]))


@on_fused_targets
@pytest.mark.usefixtures("gigabytes")
def test_results_and_workspaces_past_4_gib(target):
    query, key, value = make_qkv(target, (17, 64, 16384, 128), keys=130)
    # The query doubles as dO, which saves 4 GiB.
    check(target, query, key, value, grad_out=query, sample=Sample.spread(query, key, batches=2))


@on_every_target
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("many", ["batches", "heads"])
def test_large_grid(target, many):
    heads, head_dim = (1, 8) if target.device == "cpu" else (8, 64)
    shape = (65536, heads, 4, head_dim) if many == "batches" else (1, 65536, 4, head_dim)
    query, key, value = make_qkv(target, shape, dtype=torch.float16)
    check(target, query, key, value, sample=Sample.spread(query, key, batches=512, kv_heads=512))


@on_every_target
@pytest.mark.parametrize("transposed", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("layout", ["sequence_major", "transposed"])
def test_mixed_layouts(target, transposed, layout):
    qkv = list(make_qkv(target, (2, 4, 72, 64)))
    qkv[transposed] = in_layout(qkv[transposed], layout)
    check(target, *qkv)


@on_every_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("offset", [1, 2, 3])
def test_unaligned_pointers(target, dtype, offset):
    query, key, value = make_qkv(target, (6, 4, 64, 64), dtype=dtype)
    *qkv, grad_out = (
        torch.cat([tensor.new_full((offset,), math.nan), tensor.flatten()])[offset:].view_as(tensor)
        for tensor in (query, key, value, make_grad_out(query, value))
    )
    check(target, *qkv, grad_out=grad_out)


@on_every_target
def test_layout_of_grad_out_changes_between_calls(target):
    query, key, value = make_qkv(target, (2, 4, 64, 64))
    dense = make_grad_out(query, value)
    from_scalar = dense.new_ones(()).expand_as(dense)
    for grad_out in (dense, in_layout(dense, "sequence_major"), in_layout(dense, "transposed"), from_scalar, dense):
        check(target, query, key, value, grad_out=grad_out)


@on_every_target
@pytest.mark.parametrize("head_dim", [20, 64, 72, 128, 200])
@pytest.mark.parametrize("layout", ["padded", "aligned_rows"])
def test_unused_memory_never_matters(target, head_dim, layout):
    query, key, value = make_qkv(target, (2, 2, 67, head_dim), keys=131)
    tensors = (query, key, value, make_grad_out(query, value))

    def results_beside(fill):
        *qkv, grad_out = (in_layout(tensor, layout, fill) for tensor in tensors)
        return check(target, *qkv, grad_out=grad_out, deterministic=True)

    assert_same_bits(results_beside(0.0), results_beside(math.nan))


@on_every_target
@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
@pytest.mark.parametrize(("queries", "head_dim"), [(1, 128), (1, 20), (131, 72)])
def test_out_with_grouped_heads(target, layout, queries, head_dim):
    qkv = make_qkv(target, (3, 10, queries, head_dim), keys=200, kv_heads=2)
    check_out(target, *qkv, layout, enable_gqa=True)


MEMCHECK_CALLS = [
    # queries, keys, head_dim, value_dim, arguments
    (1, 3, 64, 64, {}),
    (193, 131, 64, 64, {"is_causal": True}),
    (70, 200, 20, 7, {"window": (40, 9)}),
    (129, 65, 96, 96, {"return_lse": True}),
    (67, 257, 72, 72, {"is_causal": True, "causal_align": "bottom_right"}),
    (131, 193, 128, 128, {}),
    (259, 81, 128, 128, {"is_causal": True, "causal_align": "bottom_right", "return_lse": True}),
    (65, 300, 120, 64, {"is_causal": True, "deterministic": True}),
    (130, 97, 192, 128, {"is_causal": True}),
    (63, 129, 136, 104, {"window": (17, None), "deterministic": True}),
    (129, 81, 256, 256, {}),
    (79, 161, 250, 250, {"is_causal": True, "causal_align": "bottom_right"}),
    (150, 150, 64, 256, {"window": (64, 0), "deterministic": True, "return_lse": True}),
]


@pytest.mark.memcheck
@on_fused_targets
@pytest.mark.parametrize("index", range(len(MEMCHECK_CALLS)))
def test_tiny_ragged_calls(target, index):
    # Each tensor fills its own allocation, so that a sanitizer sees any access past its end.
    queries, keys, head_dim, value_dim, arguments = MEMCHECK_CALLS[index]
    sizes = {"keys": keys, "kv_heads": 2 if index % 3 else 1, "value_dim": value_dim}
    qkv = make_qkv(target, (2, 2, queries, head_dim), **sizes, dtype=(torch.bfloat16, torch.float16)[index % 2])
    check(target, *qkv, enable_gqa=True, **arguments)


@pytest.mark.memcheck
@on_fused_targets
@pytest.mark.parametrize(("queries", "layout"), [(1, "sequence_major"), (67, "offset_1")])
def test_tiny_calls_with_out(target, queries, layout):
    check_out(target, *make_qkv(target, (2, 4, queries, 64), keys=131, kv_heads=2), layout, enable_gqa=True)
