"""The calls that a self-test makes. Each gives what it found wrong beside `math`, or None."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux._private import no_autocast
from attnmux.backends import _device, _tile_mask
from attnmux.backends._interface import Backend, Call, Saved, Tangents
from attnmux.backends._math.attention import Math
from attnmux.backends._selftest.kinds import PLAIN_CALLS, kind_of
from attnmux.problem import OPEN, Extras, Feature, Problem

_HEADS, _TOKENS = 2, 75  # two heads on one key head, and more than one tile, the last of them ragged
DECODING_LENGTHS = 3, 300  # enough keys to be cut and merged
_SHARING_BATCH, _WINDOW, _BIASED_KEYS = 17, 40, 203
_PAGES, _PAGE_SIZE, _SHORT_LENGTH = 41, 16, 21
# Of the largest value: several times a sound kernel's error, and far below that of a wrong layout or reduction.
_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-7, torch.float32: 2**-13, torch.float64: 2**-30}

# Gives a backend's results by name, from inputs that it first passes through its second argument.
_Run = Callable[[Backend, Callable[[Tensor], Tensor]], dict[str, Tensor]]


def _extras(problem: Problem, queries: int, keys: int) -> Extras:
    query, key = torch.arange(queries, device="cpu")[:, None], torch.arange(keys, device="cpu")
    # Every third key is hidden, and the rest get a bias that is exact in any dtype.
    steps = ((query + 2 * key) % 5)[None, None]
    bias = (steps / 4).masked_fill(key % 3 == 1, -torch.inf).to(problem.dtype)
    of_queries, of_keys = (
        torch.tensor([0, 2 * count // 5, 2 * count // 5, count - 1], dtype=torch.int32, device="cpu")
        for count in (queries, keys)
    )
    per_head = torch.tensor([0.125, 0.5], dtype=torch.float32, device="cpu")
    rng_state = torch.tensor([2**40 + 1, 2**33 + 7], device="cpu")
    by_feature = {
        Feature.BOOL_MASK: {"attn_mask": bias > 0},
        Feature.FLOAT_MASK: {"attn_mask": bias},
        Feature.ALIBI: {"alibi_slopes": per_head[None]},
        Feature.SINKS: {"sinks": per_head},
        Feature.DROPOUT: {"rng_state": rng_state},
        Feature.PACKED: {"cu_seqlens_q": of_queries, "cu_seqlens_k": of_keys},
    }
    used: dict[str, Any] = {
        name: tensor for feature in problem.features for name, tensor in by_feature.get(feature, {}).items()
    }
    return Extras(**used)


def _results(
    backend: Backend, call: Call, tensors: list[Tensor], problem: Problem, extras: Extras
) -> dict[str, Tensor]:
    kernels = backend.kernels(problem)
    query, key, value, grad_out = tensors
    extras = Extras._make(each.to(query.device) if isinstance(each, Tensor) else each for each in extras)
    out, stats = kernels.forward(call, query, key, value, extras, None, True)
    assert stats is not None
    results = {"the output": out, "the LSE": stats.sum(-1).nan_to_num(torch.nan, torch.inf, 0.0)}
    if call.finds_max_logit:
        results["the largest score"] = stats[..., 0]
    if Feature.GRADIENTS in problem.features:
        saved, mask_grad = Saved(query, key, value, out, stats, extras), Feature.MASK_GRADIENT in problem.features
        grads = kernels.backward(call, saved, grad_out, None, mask_grad, False)
        results |= {"dQ": grads.query, "dK": grads.key, "dV": grads.value}
        results |= {} if grads.attn_mask is None else {"the mask's gradient": grads.attn_mask}
    return {name: result.cpu().double() for name, result in results.items()}


def find_fault(
    backend: Backend, problem: Problem, lengths: tuple[int, int] | None = None, given: Extras | None = None
) -> str | None:
    """Without lengths, it is a causal forward and backward, as far as the backend has those."""
    for feature in () if lengths else (Feature.CAUSAL, Feature.GRADIENTS):
        if not backend.refusals(problem.needing(feature)):
            problem = problem.needing(feature)
    queries, keys = lengths or (_TOKENS, _TOKENS)
    head_dim, value_dim = problem.head_dim, problem.value_dim
    generator = torch.Generator("cpu").manual_seed(0)
    tensors = [
        torch.randn(1, *shape, generator=generator, dtype=torch.float32, device="cpu").to(problem.dtype)
        for shape in (
            (_HEADS, queries, head_dim),
            (1, keys, head_dim),
            (1, keys, value_dim),
            (_HEADS, queries, value_dim),
        )
    ]
    call = Call(
        head_dim**-0.5,
        value_dim,
        left=_WINDOW if Feature.WINDOW in problem.features else OPEN,
        right=0 if Feature.CAUSAL in problem.features else OPEN,
        bottom_right=Feature.BOTTOM_RIGHT in problem.features,
        dropout_p=0.25 if Feature.DROPOUT in problem.features else 0.0,
        softcap=8.0 if Feature.SOFTCAP in problem.features else None,
        return_lse=True,
        finds_max_logit=Feature.MAX_LOGIT in problem.features,
        by_distance=Feature.DISTANCE_BIAS in problem.features,
    )
    extras = given or _extras(problem, queries, keys)
    return _compare(
        backend, problem, lambda backend, convert: _results(backend, call, [*map(convert, tensors)], problem, extras)
    )


def find_bias_fault(backend: Backend, plain: Problem) -> str | None:
    """Left padding that all rows share, a bias for each head, and a window. The first two leave rows with no key."""
    padding = torch.arange(_BIASED_KEYS, device="cpu").view(1, 1, 1, -1) >= 9
    bias = _extras(plain.needing(Feature.FLOAT_MASK), _TOKENS, _BIASED_KEYS).attn_mask
    assert bias is not None
    bias = torch.cat((bias, bias.flip(3)), 1)
    bias[:, 1, 5] = -torch.inf
    cases = (
        ((Feature.BOOL_MASK, Feature.CAUSAL), padding),
        ((Feature.FLOAT_MASK,), bias),
        ((Feature.WINDOW, Feature.CAUSAL, Feature.BOTTOM_RIGHT), None),
    )
    for features, mask in cases:
        problem = plain.needing(*features)
        if backend.refusals(problem):
            continue
        if not backend.refusals(problem.needing(Feature.GRADIENTS)):
            problem = problem.needing(Feature.GRADIENTS)
        if fault := find_fault(backend, problem, (_TOKENS, _BIASED_KEYS), Extras(attn_mask=mask)):
            return fault
    return None


def find_tile_mask_fault(backend: Backend, plain: Problem) -> str | None:
    """In both forms, with tiles that are empty, whole and mixed."""
    problem, side = plain.needing(Feature.TILE_MASK), _tile_mask.SIDE
    query = torch.arange(_TOKENS, dtype=torch.int32, device="cpu")
    intervals = torch.stack((query % 7, query + 2 * side, query * 0 + 6 * side, query * 0 + 6 * side + 9), -1)
    kept = _tile_mask.keeps(intervals, None, slice(0, _TOKENS), slice(0, 7 * side))
    tiles = pad(kept, (0, 0, 0, side - _TOKENS)).unflatten(1, (7, side)).transpose(0, 1)
    bits = _tile_mask.pack(torch.stack((tiles[0] & False, tiles[0] | True, tiles[0], tiles[2], tiles[6])))
    table = torch.tensor([[2, _tile_mask.WHOLE, 3, *[_tile_mask.EMPTY] * 3, 4]], dtype=torch.int32, device="cpu")
    forms = Extras(tile_mask=intervals[None, None]), Extras(tile_mask=table[None, None], tile_bits=bits)
    if not backend.refusals(problem.needing(Feature.GRADIENTS)):
        problem = problem.needing(Feature.GRADIENTS)
    return next(filter(None, (find_fault(backend, problem, (_TOKENS, 7 * side), each) for each in forms)), None)


def find_distance_fault(backend: Backend, plain: Problem) -> str | None:
    """A bias for each head, alone and beside a TileMask."""
    problem = plain.needing(Feature.FLOAT_MASK, Feature.DISTANCE_BIAS)
    if not backend.refusals(trained := problem.needing(Feature.GRADIENTS, Feature.MASK_GRADIENT)):
        problem = trained
    bias = (torch.arange(_HEADS * (_TOKENS + _BIASED_KEYS - 1), device="cpu") % 7).float().view(1, _HEADS, 1, -1) / 4
    query = torch.arange(_TOKENS, dtype=torch.int32, device="cpu")
    intervals = torch.stack((query % 7, query + 9, query * 0, query * 0), -1)[None, None]
    cases = (problem, Extras(bias)), (problem.needing(Feature.TILE_MASK), Extras(bias, tile_mask=intervals))
    faults = (
        find_fault(backend, each, (_TOKENS, _BIASED_KEYS), given) for each, given in cases if not backend.refusals(each)
    )
    return next(filter(None, faults), None)


def find_mask_gradient_fault(backend: Backend, problem: Problem, mask_dtype: torch.dtype) -> str | None:
    """A bias for each head, under a batch that is cut into unequal parts."""
    generator = torch.Generator("cpu").manual_seed(0)
    widths = problem.head_dim, problem.head_dim, problem.value_dim, problem.value_dim
    *tensors, bias = (
        torch.randn(batch, _HEADS, _TOKENS, width, generator=generator, dtype=torch.float32, device="cpu")
        for batch, width in (*((_SHARING_BATCH, width) for width in widths), (1, _TOKENS))
    )
    call = Call(problem.head_dim**-0.5, problem.value_dim, deterministic=True)  # so that no atomics take over

    def run(backend: Backend, convert: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        query, key, value, grad_out = (convert(each.to(problem.dtype)) for each in tensors)
        kernels, extras = backend.kernels(problem), Extras(attn_mask=convert(bias.to(mask_dtype)))
        out, stats = kernels.forward(call, query, key, value, extras, None, True)
        assert stats is not None
        grads = kernels.backward(call, Saved(query, key, value, out, stats, extras), grad_out, None, True, False)
        assert grads.attn_mask is not None
        return {"the mask's gradient": grads.attn_mask.cpu().double()}

    return _compare(backend, problem._replace(decoding=False), run)


def find_jvp_fault(backend: Backend, plain: Problem) -> str | None:
    """Causal, with enough keys for steps that need no mask."""
    problem = plain.needing(Feature.JVP, Feature.CAUSAL, Feature.BOTTOM_RIGHT)
    if backend.refusals(problem):
        return None
    head_dim, value_dim, keys = problem.head_dim, problem.value_dim, DECODING_LENGTHS[1]
    generator = torch.Generator("cpu").manual_seed(0)
    tensors = [
        torch.randn(1, *shape, generator=generator, dtype=torch.float32, device="cpu").to(problem.dtype)
        for shape in 2 * [(_HEADS, _TOKENS, head_dim), (1, keys, head_dim), (1, keys, value_dim)]
    ]
    call = Call(head_dim**-0.5, value_dim, right=0, bottom_right=True)

    def run(backend: Backend, convert: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        query, key, value, *tangents = map(convert, tensors)
        out, stats, of_out, of_lse = backend.kernels(problem).jvp(call, query, key, value, Tangents(*tangents))
        results = {"the output": out, "the LSE": stats.sum(-1), "the output's tangent": of_out}
        results["the LSE's tangent"] = of_lse
        return {name: result.cpu().double() for name, result in results.items()}

    return _compare(backend, problem, run)


def find_paged_fault(backend: Backend, problem: Problem, cache_dtype: torch.dtype) -> str | None:
    """Two sequences in shuffled pages, with NaN in the slots that they do not use, and a scale for each of K and V."""
    k_factor, v_factor = (0.75, 1.5) if Feature.SCALED_CACHE in problem.features else (1.0, 1.0)
    queries, keys = DECODING_LENGTHS if problem.decoding else (_SHORT_LENGTH, DECODING_LENGTHS[1])
    generator = torch.Generator("cpu").manual_seed(0)
    query, key, value = (
        torch.randn(*shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in (
            (2, queries, _HEADS, problem.head_dim),
            (_PAGES, _PAGE_SIZE, 1, problem.head_dim),
            (_PAGES, _PAGE_SIZE, 1, problem.value_dim),
        )
    )
    table = torch.randperm(_PAGES, generator=generator, dtype=torch.int32, device="cpu")[1:].view(2, -1)
    lengths = torch.tensor([keys, _SHORT_LENGTH], dtype=torch.int32, device="cpu")
    is_unused = torch.ones(_PAGES, _PAGE_SIZE, 1, 1, dtype=torch.bool, device="cpu")
    slots = torch.arange(table.shape[1] * _PAGE_SIZE, device="cpu")
    is_unused[table.flatten()] = (slots >= lengths[:, None]).view(-1, _PAGE_SIZE, 1, 1)
    key, value = (each.masked_fill(is_unused, torch.nan).to(cache_dtype) for each in (key, value))
    call = Call(
        problem.head_dim**-0.5, problem.value_dim, right=0, bottom_right=True, k_factor=k_factor, v_factor=v_factor
    )

    def run(backend: Backend, convert: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        tensors = convert(query.to(problem.dtype)), convert(key), convert(value)
        extras = Extras(seq_lens=lengths.to(tensors[0].device), block_table=table.to(tensors[0].device))
        out, lse = backend.kernels(problem).forward(call, *tensors, extras, None, True)
        assert lse is not None
        return {"the output": out.cpu().double(), "the LSE": lse.cpu().double()}

    return _compare(backend, problem, run)


def _compare(backend: Backend, problem: Problem, run: _Run) -> str | None:
    case = f"{str(problem.dtype).removeprefix('torch.')} with head dim {problem.head_dim}"
    if (kind := kind_of(problem)) != PLAIN_CALLS:
        case += f", {kind}"
    if problem.decoding:
        case += ", decoding"
    with torch.no_grad(), no_autocast():
        # On the CPU, so that the verdict does not rest on the device that is in doubt.
        expected = run(Math(), Tensor.double)
        try:
            actual = run(backend, lambda tensor: tensor.to(problem.device))
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernels
        except RuntimeError as error:
            if _device.is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error
            return " ".join([case, "raised", *str(error).splitlines()[:1]])
    for name, exact in expected.items():
        difference = float((actual[name] - exact).abs().max())
        allowed = _TOLERANCES[problem.dtype] * float(exact.abs().max())
        if not difference <= allowed:
            return f"in {case}, {name} differs from math's by {difference:.3g}, where {allowed:.3g} is allowed"
    return None
