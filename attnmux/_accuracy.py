"""The accuracy rule, and the two evaluations of the plain formula on which it rests.

The *reference* is the formula in float64. The *yardstick* is the same formula in fp32, rounding to the input dtype only
P, its tangent, dS and what it returns, with rowsum(dO * O) taken from the rounded output. No code is shared with any
backend.

    formula = Formula(query, key, value, is_causal=True, grad_out=grad_out)
    verdicts = judge(formula, {"out": out, "grad_query": query.grad}, Sample.spread(query, key))
    assert all(verdict.passed for verdict in verdicts), [str(verdict) for verdict in verdicts]

Results are named out, lse, grad_query, grad_key, grad_value, grad_attn_mask, grad_sinks, tangent_out and tangent_lse.
"""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

OUTPUT_FACTOR = 2
GRADIENT_FACTOR = 3
FLOORS = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10, torch.float32: 2.0**-18, torch.float64: 2.0**-40}
MOST_8BIT_L1 = 0.05  # the relative L1 error of 8-bit products on unit-normal data

_SCORES_PER_STEP = 2**25
_PER_KEY_RESULTS = ("grad_key", "grad_value")
_TANGENTS = ("tangent_query", "tangent_key", "tangent_value")


@dataclass(frozen=True, eq=False)
class Formula:
    """One call: the dense API's arguments, dropout's keep mask, its results' gradients and its inputs' tangents.

    With offsets, the tensors are a batch of one that holds packed sequences, and the slopes may be one row for each.
    Without them, a tree mask has a row for each query and a column for each of the keys that came with the queries.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    causal_align: str = "top_left"
    window: tuple[int | None, int | None] | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    keep: Tensor | None = None
    grad_out: Tensor | None = None
    grad_lse: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    tree_mask: Tensor | None = None
    tangent_query: Tensor | None = None
    tangent_key: Tensor | None = None
    tangent_value: Tensor | None = None

    def __post_init__(self) -> None:
        if self.dropout_p and self.keep is None:
            raise ValueError(f"dropout_p={self.dropout_p} needs the keep mask that the call used")


@dataclass(frozen=True)
class Sample:
    """The part of a large (B, H, S, D) call to check. A KV head brings all the query heads of its group."""

    batches: Sequence[int]
    kv_heads: Sequence[int]
    queries: Sequence[int]
    keys: Sequence[int]

    @classmethod
    def spread(
        cls, query: Tensor, key: Tensor, *, batches: int = 1, kv_heads: int = 2, rows: int = 256, seed: int = 0
    ) -> Sample:
        """Take the last and the first index of each axis, and seeded random ones up to the given counts."""
        generator = random.Random(seed)

        def pick(size: int, count: int) -> list[int]:
            if count >= size:
                return list(range(size))
            return sorted([size - 1, 0, *generator.sample(range(1, size - 1), max(count - 2, 0))][:count])

        return cls(
            pick(query.shape[0], batches),
            pick(key.shape[1], kv_heads),
            pick(query.shape[2], rows),
            pick(key.shape[2], rows),
        )


@dataclass(frozen=True)
class Verdict:
    """One result's largest error against float64, and the most that the rule allows."""

    name: str
    error: float
    allowed: float
    where: tuple[int, ...] = ()  # of the largest error; within the sample, if there is one
    extent: str = ""  # which elements break the rule

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed < math.inf  # false for a NaN on either side

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g} at {self.where}, allowed {self.allowed:.3g}{self.extent}"


def reference(formula: Formula) -> dict[str, Tensor]:
    """Every result in float64; gradients too if the formula has grad_out or grad_lse."""
    return _Evaluation(formula, torch.float64).results()


def yardstick(formula: Formula) -> dict[str, Tensor]:
    """Every result as a careful fp32 kernel would give it."""
    return _Evaluation(formula, formula.query.dtype).results()


def judge(formula: Formula, results: Mapping[str, Tensor], sample: Sample | None = None) -> list[Verdict]:
    """Hold each of a call's whole results to the rule, everywhere or only at the sample."""
    dtype = formula.query.dtype
    if not any(name.startswith("grad_") for name in results):
        formula = replace(formula, grad_out=None, grad_lse=None)
    if sample is None:
        exact, rounded = reference(formula), yardstick(formula)
    else:
        formula, results = _sampled_heads(formula, results, sample)
        exact, rounded = (_Evaluation(formula, each).sampled_results(sample) for each in (torch.float64, dtype))
    if unknown := sorted(results.keys() - exact.keys()):
        raise ValueError(f"cannot judge {unknown}: this formula gives {sorted(exact)}")
    return [_verdict(name, result.detach(), exact[name], rounded[name], dtype) for name, result in results.items()]


def _verdict(name: str, result: Tensor, exact: Tensor, rounded: Tensor, dtype: torch.dtype) -> Verdict:
    if result.shape != exact.shape:
        raise ValueError(f"{name} has shape {tuple(result.shape)}, expected {tuple(exact.shape)}")
    if exact.numel() == 0:
        return Verdict(name, 0.0, 0.0)

    def errors(values: Tensor) -> Tensor:
        # Equal infinities (the LSE of a row with no key) agree, although their difference is NaN.
        values = values.double()
        return (values - exact).abs().masked_fill(values == exact, 0).flatten()

    factor = GRADIENT_FACTOR if name.startswith("grad_") else OUTPUT_FACTOR
    largest = exact.abs().masked_fill(exact.isinf(), 0).max()
    allowed = factor * errors(rounded).max() + FLOORS[dtype] * largest
    worst, index = errors(result).max(dim=0)
    error, allowance, position = torch.stack([worst, allowed, index.double()]).tolist()
    where = tuple(int(each) for each in torch.unravel_index(torch.tensor(int(position)), exact.shape))
    if error <= allowance or math.isnan(allowance):
        return Verdict(name, error, allowance, where)
    wrong = (~(errors(result) <= allowance)).view(exact.shape).nonzero()
    box = ", ".join(
        f"{low}:{high + 1}" for low, high in zip(wrong.amin(0).tolist(), wrong.amax(0).tolist(), strict=True)
    )
    extent = f" (got {result[where].item():.4g} for {exact[where].item():.4g}; {len(wrong)} wrong within [{box}])"
    return Verdict(name, error, allowance, where, extent)


def _select(tensor: Tensor, dim: int, indices: Tensor | Sequence[int]) -> Tensor:
    """Index an axis, unless the tensor only broadcasts along it."""
    if tensor.dim() < -dim or tensor.shape[dim] == 1:
        return tensor
    return tensor.index_select(dim, torch.as_tensor(indices, device=tensor.device))


def _sampled_heads(
    formula: Formula, results: Mapping[str, Tensor], sample: Sample
) -> tuple[Formula, dict[str, Tensor]]:
    """Cut the formula down to the sample's heads, and the results down to its heads and rows."""
    query, key, value = formula.query, formula.key, formula.value
    if query.dim() != 4 or key.shape[:-1] != value.shape[:-1] or key.shape[:-3] != query.shape[:1]:
        raise ValueError("a sample needs 4-D inputs with one batch size, and as many value heads as key heads")
    if formula.cu_seqlens_q is not None:
        raise ValueError("packed sequences cannot be sampled; judge some of them as dense calls")
    group = query.shape[1] // key.shape[1]
    query_heads = [kv_head * group + member for kv_head in sample.kv_heads for member in range(group)]

    def cut(tensor: Tensor, head_dim: int, heads: Sequence[int] = query_heads) -> Tensor:
        return _select(_select(tensor.detach(), head_dim - 1, sample.batches), head_dim, heads)

    head_dims = {"attn_mask": -3, "keep": -3, "grad_out": -3, "grad_lse": -2, "alibi_slopes": -1, "sinks": -1}
    optional = {name: getattr(formula, name) for name in head_dims}
    changes: dict = {name: cut(tensor, head_dims[name]) for name, tensor in optional.items() if tensor is not None}
    changes.update(query=cut(query, -3), key=cut(key, -3, sample.kv_heads), value=cut(value, -3, sample.kv_heads))
    for name, heads in zip(_TANGENTS, (query_heads, sample.kv_heads, sample.kv_heads), strict=True):
        if (tangent := getattr(formula, name)) is not None:
            changes[name] = cut(tangent, -3, heads)

    def cut_result(name: str, result: Tensor) -> Tensor:
        if name in ("lse", "tangent_lse"):
            return cut(_select(result, -1, sample.queries), -2)
        if name in _PER_KEY_RESULTS:
            return cut(_select(result, -2, sample.keys), -3, sample.kv_heads)
        return cut(_select(result, -2, sample.queries), -3) if name in ("out", "tangent_out", "grad_query") else result

    return replace(formula, **changes), {name: cut_result(name, result) for name, result in results.items()}


class _Evaluation:
    """The formula, a few query rows at a time, in float64 or else in fp32 with the yardstick's roundings."""

    def __init__(self, formula: Formula, dtype: torch.dtype) -> None:
        self.formula = formula
        self.dtype = dtype
        self.compute_dtype = torch.promote_types(dtype, torch.float32)
        self.device = formula.query.device
        if self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            raise RuntimeError("the yardstick needs true fp32 matrix products, but TF32 is switched on")
        inputs = (formula.query, formula.key, formula.value)
        self.heads = max(tensor.shape[-3] if tensor.dim() > 2 else 1 for tensor in inputs)
        self.query, self.key, self.value = (self._repeat_heads(self._widen(tensor)) for tensor in inputs)
        self.leading = torch.broadcast_shapes(self.query.shape[:-2], self.key.shape[:-2], self.value.shape[:-2])
        self.query = self.query.expand(*self.leading, -1, -1)
        self.all_queries = torch.arange(self.query.shape[-2], device=self.device)
        self.all_keys = torch.arange(self.key.shape[-2], device=self.device)
        self.scale = 1 / math.sqrt(max(self.query.shape[-1], 1)) if formula.scale is None else formula.scale
        self.has_gradients = formula.grad_out is not None or formula.grad_lse is not None
        self._place_queries()

    def _place_queries(self) -> None:
        """Finds each query's sequence, the keys of that sequence, and the key on the query's diagonal."""
        formula = self.formula
        query_ends, key_ends = [0, len(self.all_queries)], [0, len(self.all_keys)]
        if formula.cu_seqlens_q is not None and formula.cu_seqlens_k is not None:
            query_ends, key_ends = formula.cu_seqlens_q.tolist(), formula.cu_seqlens_k.tolist()
            unused_keys = ((self.all_keys < key_ends[0]) | (self.all_keys >= key_ends[-1]))[:, None]
            self.key, self.value = self.key.masked_fill(unused_keys, 0), self.value.masked_fill(unused_keys, 0)
        places = torch.zeros(4, len(self.all_queries), 1, dtype=torch.int64, device=self.device)
        self.sequence, self.first_key, self.last_key, self.diagonal = places
        self.unused = ((self.all_queries < query_ends[0]) | (self.all_queries >= query_ends[-1]))[:, None]
        self.last_key -= 1
        corner = {"top_left": 0, "bottom_right": 1}[formula.causal_align]
        for index, (queries, keys) in enumerate(zip(pairwise(query_ends), pairwise(key_ends), strict=True)):
            rows = slice(*queries)
            self.sequence[rows], self.first_key[rows], self.last_key[rows] = index, keys[0], keys[1] - 1
            self.diagonal[rows] = self.all_queries[rows, None] + (keys[corner] - queries[corner])

    def results(self) -> dict[str, Tensor]:
        return self._evaluate(self.all_queries, None)

    def sampled_results(self, sample: Sample) -> dict[str, Tensor]:
        """A query's results need every key, and a key's gradients need every query, so each takes its own pass."""
        by_query = self._evaluate(torch.as_tensor(sample.queries, device=self.device), None)
        if not self.has_gradients:
            return by_query
        by_key = self._evaluate(self.all_queries, torch.as_tensor(sample.keys, device=self.device))
        results = {name: by_query[name] for name in by_query.keys() - {"grad_attn_mask", "grad_sinks"}}
        return results | {name: by_key[name] for name in _PER_KEY_RESULTS}

    def _evaluate(self, queries: Tensor, keys: Tensor | None) -> dict[str, Tensor]:
        """The results at `queries`; with `keys`, the gradients that flow through those keys alone."""
        formula = self.formula
        mask = formula.attn_mask
        per_query_dims = {"out": -2, "lse": -1, "tangent_out": -2, "tangent_lse": -1, "grad_query": -2}
        if mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
            per_query_dims["grad_attn_mask"] = -2
        parts: dict[str, list[Tensor]] = {name: [] for name in per_query_dims}
        totals: dict[str, Tensor] = {}
        step = max(_SCORES_PER_STEP // max(self.leading.numel() * len(self.all_keys), 1), 1)
        with torch.autocast(self.device.type, enabled=False):
            for rows in queries.split(step):
                for name, part in self._rows(rows, keys).items():
                    if name in parts:
                        parts[name].append(part)
                    else:
                        totals[name] = totals[name] + part if name in totals else part
        totals.update({name: torch.cat(parts[name], dim) for name, dim in per_query_dims.items() if parts[name]})
        for name in totals.keys() - {"out", "lse", "tangent_out", "tangent_lse"}:
            source = getattr(formula, name.removeprefix("grad_"))
            if name in ("grad_query", *_PER_KEY_RESULTS):
                totals[name] = self._sum_repeats(totals[name], source)
            if self.dtype != torch.float64:
                totals[name] = totals[name].to(source.dtype).to(self.compute_dtype)
        return totals

    def _rows(self, rows: Tensor, keys: Tensor | None) -> dict[str, Tensor]:
        formula = self.formula
        query = self.query.index_select(-2, rows).masked_fill(self.unused[rows], 0)
        scores = query @ self.key.mT * self.scale
        cap_slope = None
        if formula.softcap:
            squashed = torch.tanh(scores / formula.softcap)
            scores, cap_slope = formula.softcap * squashed, 1 - squashed**2
        probabilities, sink_probability, lse = self._softmax(self._bias_and_mask(scores, rows), rows)
        keep = None
        if formula.keep is not None:
            survivors = 1 - formula.dropout_p
            keep = self._widen(_select(formula.keep, -2, rows)) * (1 / survivors if survivors else 0)
        weights = self._round(probabilities if keep is None else probabilities * keep)
        out = self._round(weights @ self.value)
        results = {"out": out, "lse": lse}
        if any(getattr(formula, name) is not None for name in _TANGENTS):
            results |= self._tangents(rows, query, cap_slope, probabilities, keep)
        if not self.has_gradients:
            return results

        def columns(tensor: Tensor, dim: int = -1) -> Tensor:
            return tensor if keys is None else _select(tensor, dim, keys)

        grad_out = torch.zeros_like(out)
        if formula.grad_out is not None:
            grad_out = self._widen(formula.grad_out.index_select(-2, rows)).masked_fill(self.unused[rows], 0)
        row_term = (grad_out * out).sum(-1, keepdim=True)
        if formula.grad_lse is not None:
            row_term = row_term - self._widen(formula.grad_lse.index_select(-1, rows))[..., None]
        grad_weights = grad_out @ columns(self.value, -2).mT
        if keep is not None:
            grad_weights = grad_weights * columns(keep)
        grad_scores = columns(probabilities) * (grad_weights - row_term)

        mask = formula.attn_mask
        if mask is not None and mask.is_floating_point() and keys is None:
            results["grad_attn_mask"] = self._round(grad_scores).sum_to_size(_select(mask, -2, rows).shape)
        if formula.sinks is not None:
            results["grad_sinks"] = -(sink_probability * row_term).sum((-2, -1)).sum_to_size(formula.sinks.shape)
        grad_scores = self._round(grad_scores if cap_slope is None else grad_scores * columns(cap_slope))
        results["grad_query"] = grad_scores @ columns(self.key, -2) * self.scale
        results["grad_key"] = grad_scores.mT @ query * self.scale
        results["grad_value"] = columns(weights).mT @ grad_out
        return results

    def _tangents(
        self, rows: Tensor, query: Tensor, cap_slope: Tensor | None, probabilities: Tensor, keep: Tensor | None
    ) -> dict[str, Tensor]:
        given = [getattr(self.formula, name) for name in _TANGENTS]
        of_query, of_key, of_value = (
            torch.zeros_like(primal) if tangent is None else self._repeat_heads(self._widen(tangent))
            for tangent, primal in zip(given, (self.query, self.key, self.value), strict=True)
        )
        of_scores = (of_query.index_select(-2, rows) @ self.key.mT + query @ of_key.mT) * self.scale
        if cap_slope is not None:
            of_scores = of_scores * cap_slope
        of_lse = (probabilities * of_scores).sum(-1, keepdim=True)
        weights = probabilities if keep is None else probabilities * keep
        of_out = self._round(weights * (of_scores - of_lse)) @ self.value + self._round(weights) @ of_value
        return {"tangent_out": self._round(of_out), "tangent_lse": of_lse.squeeze(-1)}

    def _bias_and_mask(self, scores: Tensor, rows: Tensor) -> Tensor:
        formula = self.formula
        left, right = (None if side == -1 else side for side in formula.window or (None, None))
        if formula.is_causal:
            right = 0
        if formula.tree_mask is not None:
            queries, keys, right = len(self.all_queries), len(self.all_keys), None
            tree = torch.nn.functional.pad(formula.tree_mask[rows], (0, queries))[:, :queries]
            kept = torch.cat([tree.new_ones(len(rows), keys), tree], 1)[:, queries:]
            scores = scores.masked_fill(~kept, -math.inf)
        diagonal, packed = self.diagonal[rows], formula.cu_seqlens_q is not None
        if formula.alibi_slopes is not None:
            slopes = self._widen(formula.alibi_slopes)[..., None, None]
            if packed and slopes.dim() == 4 and len(slopes) > 1:
                slopes = slopes[self.sequence[rows, 0]].transpose(0, 2).reshape(-1, len(rows), 1)
            scores = scores - slopes * (self.all_keys - diagonal).abs()
        if packed:
            elsewhere = (self.all_keys < self.first_key[rows]) | (self.all_keys > self.last_key[rows])
            scores = scores.masked_fill(elsewhere, -math.inf)
        if formula.attn_mask is not None:
            mask = _select(formula.attn_mask, -2, rows)
            scores = scores + self._widen(mask) if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
        if left is not None:
            scores = scores.masked_fill(self.all_keys < diagonal - left, -math.inf)
        if right is not None:
            scores = scores.masked_fill(self.all_keys > diagonal + right, -math.inf)
        return scores

    def _softmax(self, scores: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The keys' probabilities, the sink's, and the LSE. No sink is a sink at minus infinity."""
        sink = scores.new_full((*scores.shape[:-1], 1), -math.inf)
        if self.formula.sinks is not None:
            sink = self._widen(self.formula.sinks)[:, None, None].expand_as(sink)
        sink = sink.masked_fill(self.unused[rows], -math.inf)
        peak = torch.maximum(scores.amax(-1, keepdim=True), sink) if scores.shape[-1] else sink
        peak = peak.masked_fill(peak == -math.inf, 0)
        powers, sink_power = (scores - peak).exp(), (sink - peak).exp()
        total = powers.sum(-1, keepdim=True) + sink_power
        divisor = total.masked_fill(total == 0, 1)
        return powers / divisor, sink_power / divisor, (peak + total.log()).squeeze(-1)

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.compute_dtype)

    def _round(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).to(self.compute_dtype)

    def _is_grouped(self, tensor: Tensor) -> bool:
        return tensor.dim() > 2 and 1 < tensor.shape[-3] < self.heads

    def _repeat_heads(self, tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(self.heads // tensor.shape[-3], -3) if self._is_grouped(tensor) else tensor

    def _sum_repeats(self, gradient: Tensor, source: Tensor) -> Tensor:
        if self._is_grouped(source):
            gradient = gradient.unflatten(-3, (source.shape[-3], self.heads // source.shape[-3])).sum(-3)
        return gradient.sum_to_size(*source.shape[:-2], *gradient.shape[-2:])
