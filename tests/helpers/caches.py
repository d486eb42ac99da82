"""Paged caches whose unused memory is NaN, and the accuracy rule for calls on them."""

import itertools
import math
from dataclasses import dataclass

import pytest
import torch

import attnmux
from attnmux._accuracy import Formula, judge
from attnmux.backends import _device
from attnmux.backends._math import kvcache as math_kvcache
from attnmux.dispatch.inputs import values

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
SERVERS = ["cpu", "cpu-unread", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-math"))]
READERS = [*SERVERS, pytest.param("gpu-hopper", marks=pytest.mark.gpu)]  # `hopper` reads a cache, and writes none
GPU_READERS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-hopper")]


@dataclass(frozen=True)
class Server:
    """Where calls run, and the backend that must serve them."""

    device: str
    backend: str

    @classmethod
    def named(cls, name, monkeypatch):
        """`cpu-unread` takes the path of `math` on a GPU, where no index tensor may be read."""
        if name == "cpu-unread":
            monkeypatch.setattr(math_kvcache, "_can_read", lambda tensor: False)
        if name == "gpu-hopper":
            if _device.architecture(torch.device("cuda")) != "sm_90":
                pytest.skip("needs a GPU that is sm_90")
            return cls("cuda", "hopper")
        if name == "gpu":
            return cls("cuda", "ck" if torch.version.hip else "cuda")
        return cls("cuda" if name == "gpu-math" else "cpu", "math")

    def scope(self):
        return attnmux.backends.sdpa_kernel(self.backend)

    def attend(self, *arguments, **keywords):
        with attnmux.record() as calls, self.scope():
            result = attnmux.paged_attention(*arguments, **keywords)
        assert calls == {self.backend: 1}
        return result


def stop_checking_values(monkeypatch):
    monkeypatch.setattr(values, "checks_values", lambda tensor: False)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def normal(*shape, dtype, device, seed=0, std=1.0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * std).to(dtype).to(device)


class Paged:
    """Sequences of given lengths in shuffled pages. `keys` and `values` hold each one's (length, heads, width)."""

    def __init__(
        self, device, lengths, *, page=16, kv_heads=2, head_dim=64, value_dim=None, dtype=torch.bfloat16,
        unused=math.nan, room=0, index_dtype=torch.int32, latent=False,
    ):  # fmt: skip
        counts = [-(-(length + room) // page) for length in lengths]
        order = iter(torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(1)).tolist())
        table = [[*itertools.islice(order, count), *[-1] * (max(counts) + 1 - count)] for count in counts]
        self.block_table = torch.tensor(table, dtype=index_dtype).to(device)
        self.seq_lens = torch.tensor(lengths, dtype=index_dtype).to(device)
        caches, contents = [], []
        for seed, width in ((2, head_dim), (3, value_dim or head_dim)):
            cache = torch.full((sum(counts) + 2, page, kv_heads, width), unused).to(dtype)
            rows = normal(sum(lengths), kv_heads, width, dtype=dtype, device="cpu", seed=seed).split(list(lengths))
            for pages, tokens in zip(table, rows, strict=True):
                slots = torch.arange(len(tokens))
                bits(cache)[torch.tensor(pages)[slots // page], slots % page] = bits(tokens)
            caches.append(cache.to(device))
            contents.append([tokens.to(device) for tokens in rows])
        (self.key_cache, self.value_cache), (self.keys, self.values) = caches, contents
        if latent:
            self.value_cache, self.values = caches[0][..., :value_dim], [each[..., :value_dim] for each in self.keys]

    @property
    def arguments(self):
        return self.key_cache, self.value_cache, self.block_table, self.seq_lens


def check_sequence(query, key, value, out, lse, *, k_scale=1.0, v_scale=1.0, **formula):
    """Holds one sequence, as (tokens, heads, width) and an LSE of (heads, tokens), to the accuracy rule."""
    __tracebackhide__ = True
    key, value = (
        rows.double() * torch.as_tensor(scale, device=rows.device).reshape(-1, 1)
        for rows, scale in ((key, k_scale), (value, v_scale))
    )
    formula = {"is_causal": True, "causal_align": "bottom_right"} | formula
    results = {"out": out.transpose(0, 1)} | ({} if lse is None else {"lse": lse})
    verdicts = judge(Formula(*(each.transpose(0, 1) for each in (query, key, value)), **formula), results)
    assert all(verdict.passed for verdict in verdicts), [str(verdict) for verdict in verdicts]


def check_paged(server, query, cache, *, cu_seqlens_q=None, alibi_slopes=None, tree_mask=None, **keywords):
    __tracebackhide__ = True
    out, lse = server.attend(
        query, *cache.arguments, cu_seqlens_q=cu_seqlens_q, alibi_slopes=alibi_slopes, tree_mask=tree_mask,
        return_lse=True, **keywords,
    )  # fmt: skip
    formula = {name: each for name, each in keywords.items() if name not in ("num_splits", "max_seqlen_q", "out")}
    for index, (key, value) in enumerate(zip(cache.keys, cache.values, strict=True)):
        span = index if cu_seqlens_q is None else slice(*cu_seqlens_q[index : index + 2].tolist())
        own_lse = lse[index] if cu_seqlens_q is None else lse[:, span]
        slopes = alibi_slopes[index] if alibi_slopes is not None and alibi_slopes.dim() == 2 else alibi_slopes
        tree = None if tree_mask is None else tree_mask[span]
        check_sequence(query[span], key, value, out[span], own_lse, alibi_slopes=slopes, tree_mask=tree, **formula)
    return out, lse


class Batch(Paged):
    """Requests of (queries, keys), packed, with a hint that sends them to the prefill kernels however few they are."""

    def __init__(self, server, requests, *, group=2, std=4.0, query_dtype=None, **cache):
        counts, lengths = zip(*requests, strict=True)
        super().__init__(server.device, lengths, **cache)
        _, _, kv_heads, head_dim = self.key_cache.shape
        dtype = query_dtype or (torch.bfloat16 if self.key_cache.dtype in FP8 else self.key_cache.dtype)
        self.query = normal(sum(counts), group * kv_heads, head_dim, dtype=dtype, device=server.device, std=std)
        self.offsets = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32).to(server.device)
        self.server = server

    def attend(self, **keywords):
        keywords = {"cu_seqlens_q": self.offsets, "max_seqlen_q": 2**20, "return_lse": True} | keywords
        return self.server.attend(self.query, *self.arguments, **keywords)

    def check(self, **keywords):
        __tracebackhide__ = True
        keywords = {"cu_seqlens_q": self.offsets, "max_seqlen_q": 2**20} | keywords
        return check_paged(self.server, self.query, self, **keywords)


def same_bits(first, second):
    return all(torch.equal(bits(a), bits(b)) for a, b in zip(first, second, strict=True))


def relaid(tensor, layout):
    """The same values in other memory. The gaps hold NaN, in every dtype but the `fnuz` ones."""
    stored = bits(tensor)
    if layout == "reversed":
        order = tuple(reversed(range(tensor.dim())))
        return stored.permute(order).contiguous().permute(order).view(tensor.dtype)
    if layout == "heads_first":
        return stored.transpose(-3, -2).contiguous().transpose(-3, -2).view(tensor.dtype)
    before, after = {"misaligned": (1, 2), "half_aligned": (8 // tensor.element_size(),) * 2, "gaps": (16, 32)}[layout]
    padded = torch.nn.functional.pad(stored, (before, after), value=torch.iinfo(stored.dtype).max)
    return padded[..., before:-after].view(tensor.dtype)


LAYOUTS = ["gaps", "heads_first", "half_aligned", "misaligned", "reversed"]
