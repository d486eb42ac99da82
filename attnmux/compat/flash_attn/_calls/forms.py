"""The forms in which flash-attn takes q, k and v. Each `read` is spelt out, for its host time.

A kind needs no `layout`, since only a strided tensor has an alias. A dense one ends with `is_usual_layout`.
"""

from typing import Any

from torch import Tensor

from attnmux._checks import differ
from attnmux._private import alias
from attnmux.backends._layout import is_usual_layout
from attnmux.compat.flash_attn._calls.translate import check_rank
from attnmux.dispatch.inputs.form import Form, Reading


class _Apart(Form):
    def check(self, q: Any, k: Any, v: Any) -> None:
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            if not (isinstance(tensor, Tensor) and tensor.dim() == 4):
                check_rank(name, tensor, "batch", "tokens", "heads", "head dim")
        if differ(k.shape[0], q.shape[0]) or differ(v.shape[0], q.shape[0]):
            raise ValueError(f"q, k and v must have one batch size, got {q.shape[0]}, {k.shape[0]} and {v.shape[0]}")

    def read(self, q: Tensor, k: Tensor, v: Tensor) -> Reading:
        q_batch, queries, q_heads, q_dim = q.shape
        k_batch, keys, k_heads, k_dim = k.shape
        v_batch, values, v_heads, v_dim = v.shape
        q0, q1, q2, q3 = q.stride()
        k0, k1, k2, k3 = k.stride()
        v0, v1, v2, v3 = v.stride()
        strides, row = (q0, q2, q1, q3), q_heads * q_dim
        size = queries * row
        return (
            (
                self, q_batch, q_heads, q_dim, k_batch, k_heads, k_dim, v_batch, v_heads, v_dim, values == keys,
                q.dtype, k.dtype, v.dtype, q.device, k.device, v.device,
                (q_heads > 1 and strides == (size, q_dim, row, 1)) or strides == (size, queries * q_dim, q_dim, 1),
            ),
            queries, keys,
            alias(q, (q_batch, q_heads, queries, q_dim), strides),
            alias(k, (k_batch, k_heads, keys, k_dim), (k0, k2, k1, k3)),
            alias(v, (v_batch, v_heads, values, v_dim), (v0, v2, v1, v3)),
        )  # fmt: skip


class _StackedKv(Form):
    def check(self, q: Any, kv: Any, _: None) -> None:
        check_rank("kv", kv, "batch", "tokens", "2", "KV heads", "head dim")
        check_rank("q", q, "batch", "tokens", "heads", "head dim")
        if differ(q.shape[0], kv.shape[0]):
            raise ValueError(f"q and kv must have one batch size, got {q.shape[0]} and {kv.shape[0]}")

    def read(self, q: Tensor, kv: Tensor, _: None) -> Reading:
        q_batch, queries, q_heads, q_dim = q.shape
        batch, keys, parts, heads, width = kv.shape
        q0, q1, q2, q3 = q.stride()
        k0, k1, step, k2, k3 = kv.stride()
        q_strides, shape, strides = (q0, q2, q1, q3), (batch, heads, keys, width), (k0, k2, k1, k3)
        if parts != 2:
            self.check(q, kv, None)
        return (
            (
                self, q_batch, q_heads, q_dim, batch, heads, width, q.dtype, kv.dtype, q.device, kv.device,
                is_usual_layout(q_heads, queries, q_dim, q_strides),
            ),
            queries, keys,
            alias(q, (q_batch, q_heads, queries, q_dim), q_strides),
            alias(kv, shape, strides), alias(kv, shape, strides, step),
        )  # fmt: skip


class _StackedQkv(Form):
    def check(self, qkv: Any, _: None, __: None) -> None:
        check_rank("qkv", qkv, "batch", "tokens", "3", "heads", "head dim")

    def read(self, qkv: Tensor, _: None, __: None) -> Reading:
        batch, tokens, parts, heads, width = qkv.shape
        s0, s1, step, s2, s3 = qkv.stride()
        shape, strides = (batch, heads, tokens, width), (s0, s2, s1, s3)
        if parts != 3:
            self.check(qkv, None, None)
        return (
            (self, batch, heads, width, qkv.dtype, qkv.device, is_usual_layout(heads, tokens, width, strides)),
            tokens, tokens,
            alias(qkv, shape, strides), alias(qkv, shape, strides, step), alias(qkv, shape, strides, 2 * step),
        )  # fmt: skip


class _PackedStack(Form):
    def check(self, q: Any, kv: Any, _: None) -> None:
        if self.count == 1:
            check_rank("qkv", q, "tokens", "3", "heads", "head dim")
        else:
            check_rank("kv", kv, "tokens", "2", "KV heads", "head dim")
            check_rank("q", q, "tokens", "heads", "head dim")

    def read(self, q: Tensor, kv: Tensor, _: None) -> Reading:
        """The route adds the kind of a call with offsets, and its lengths."""
        stack = q if self.count == 1 else kv
        tokens, parts, heads, width = stack.shape
        s0, step, s1, s2 = stack.stride()
        shape, strides = (tokens, heads, width), (s0, s1, s2)
        if parts + self.count != 4:
            self.check(q, kv, None)
        first, second = alias(stack, shape, strides), alias(stack, shape, strides, step)
        if parts == 2:
            return self, 0, 0, q, first, second
        return self, 0, 0, first, second, alias(stack, shape, strides, 2 * step)


APART, KV, QKV = _Apart(3, True), _StackedKv(2, True), _StackedQkv(1, True)
PACKED_KV, PACKED_QKV = _PackedStack(2, False), _PackedStack(1, False)
