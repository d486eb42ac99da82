"""Small Triton kernels. Triton's compiler knows AMD's matrix layouts independently of this project."""

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    product = tl.dot(tl.load(a + m[:, None] * K + k), tl.load(b + k[:, None] * N + n), input_precision="ieee")
    tl.store(out + m[:, None] * N + n, product)


@triton.jit
def load_rows(base, rows, count, D: tl.constexpr):
    return tl.load(base + rows[:, None] * D + tl.arange(0, D), mask=rows[:, None] < count, other=0.0)


@triton.jit
def causal_forward(query, key, value, out, lse, length, scale, TILE: tl.constexpr, D: tl.constexpr):
    first = tl.program_id(1) * length
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    q = load_rows(query + first * D, rows, length, D)
    peak = tl.full([TILE], float("-inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, D], tl.float32)
    for tile in range(tl.program_id(0) + 1):
        keys = tile * TILE + tl.arange(0, TILE)
        scores = tl.dot(q, tl.trans(load_rows(key + first * D, keys, length, D))) * scale
        scores = tl.where(keys <= rows[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p = tl.exp(scores - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(q.dtype), load_rows(value + first * D, keys, length, D), acc * shrink[:, None])
        peak = new_peak
    result = (acc / total[:, None]).to(q.dtype)
    tl.store(out + (first + rows[:, None]) * D + tl.arange(0, D), result, mask=rows[:, None] < length)
    tl.store(lse + first + rows, peak + tl.log(total), mask=rows < length)


@triton.jit
def causal_backward(
    query, key, value, out, grad_out, lse, grad_query, grad_key, grad_value, length, scale,
    TILE: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(1) * length
    keys = tl.program_id(0) * TILE + tl.arange(0, TILE)
    k = load_rows(key + first * D, keys, length, D)
    v = load_rows(value + first * D, keys, length, D)
    dk = tl.zeros([TILE, D], tl.float32)
    dv = tl.zeros([TILE, D], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(length, TILE)):
        rows = tile * TILE + tl.arange(0, TILE)
        q = load_rows(query + first * D, rows, length, D)
        do = load_rows(grad_out + first * D, rows, length, D)
        delta = tl.sum(do.to(tl.float32) * load_rows(out + first * D, rows, length, D).to(tl.float32), 1)
        row_lse = tl.load(lse + first + rows, mask=rows < length, other=float("inf"))
        p = tl.where(keys <= rows[:, None], tl.exp(tl.dot(q, tl.trans(k)) * scale - row_lse[:, None]), 0.0)
        ds = (p * (tl.dot(do, tl.trans(v)) - delta[:, None]) * scale).to(q.dtype)
        dv = tl.dot(tl.trans(p.to(q.dtype)), do, dv)
        dk = tl.dot(tl.trans(ds), q, dk)
        where = grad_query + (first + rows[:, None]) * D + tl.arange(0, D)
        tl.atomic_add(where, tl.dot(ds, k), mask=rows[:, None] < length, sem="relaxed")
    offsets = (first + keys[:, None]) * D + tl.arange(0, D)
    tl.store(grad_key + offsets, dk, mask=keys[:, None] < length)
    tl.store(grad_value + offsets, dv, mask=keys[:, None] < length)
