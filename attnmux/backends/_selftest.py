"""A small forward and backward against `math`, for architectures and kernels on which our tests have never run."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attnmux._private import no_autocast
from attnmux._warnings import warn_caller
from attnmux.backends import _device, _registry
from attnmux.backends._interface import Backend, Call, Kernels, Saved, Tangents
from attnmux.backends._math.attention import Math
from attnmux.problem import FP8_DTYPES, OPEN, PLAIN, SCORE_CHANGES, Extras, Feature, Problem

_PROVEN = ("cpu", "meta", "sm_90")
_PROVEN_IN_FULL = ("cpu", "meta")  # where `Kernels.unproven` ones need no test either
_HEADS, _TOKENS = 2, 75  # two heads on one key head, and more than one tile, the last of them ragged
_DECODING_LENGTHS = 3, 300  # enough keys to be cut and merged
_TALL_QUERIES = 21  # whose rows several of the decode kernel's warps share
_SPLIT_KEYS = 2100  # enough for the prefill kernels to cut them
_SHARING_BATCH = 17
_PAGES, _PAGE_SIZE, _SHORT_LENGTH = 41, 16, 21
# Of the largest value: several times a sound kernel's error, and far below that of a wrong layout or reduction.
_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-7, torch.float32: 2**-13, torch.float64: 2**-30}

# Calls of each kind run different code, so each has a test of its own.
_PLAIN, _FEATURES, _PACKED = _DENSE_KINDS = "plain", "with a mask and score changes", "on packed sequences"
_PAGED = "through a block table"
_FP8_KINDS = {dtype: f"{_PAGED} on a {str(dtype).removeprefix('torch.')} cache" for dtype in FP8_DTYPES}
_KINDS = *_DENSE_KINDS, _PAGED, *_FP8_KINDS.values()

# Gives a backend's results by name, from inputs that it first passes through its second argument.
_Run = Callable[[Backend, Callable[[Tensor], Tensor]], dict[str, Tensor]]

# By backend, device, kind and variant: why it failed, or None if it passed. With no variant, the kind's latest.
_verdicts: dict[tuple[str, torch.device, str, Hashable], str | None] = {}


def kind_of(problem: Problem) -> str:
    if problem.cache_dtype is not None:
        return _PLAIN if Feature.CACHE_WRITES in problem.features else _FP8_KINDS.get(problem.cache_dtype, _PAGED)
    if Feature.PACKED in problem.features:
        return _PACKED
    return _PLAIN if problem.features <= PLAIN | {Feature.JVP} else _FEATURES


def _key(
    name: str, device: torch.device, kind: str, variant: Hashable = None
) -> tuple[str, torch.device, str, Hashable]:
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return name, device, kind, variant


def is_due(name: str, device: torch.device, kind: str = _PLAIN, variant: Hashable = None) -> bool:
    is_proven = name == "math" or _device.architecture(device) in _PROVEN
    return not is_proven and _key(name, device, kind, variant) not in _verdicts


def failed(name: str, device: torch.device) -> list[str]:
    faults = [_verdicts.get(_key(name, device, kind)) for kind in _KINDS] if _verdicts else []
    return [f"turned off on {device} because it failed its self-test: {fault}" for fault in faults if fault is not None]


def out_of_use(name: str, device: torch.device) -> list[str]:
    """Why a backend is turned off: by the user, or by its verdict."""
    return _registry.turned_off(name) + failed(name, device)


def is_withdrawn(name: str, kernels: Kernels, device: torch.device) -> bool:
    """Whether these unproven kernels of a backend have failed. That leaves its others in use."""
    return kernels.unproven is not None and _verdicts.get(_key(name, device, kernels.unproven)) is not None


def passes(backend: Backend, problem: Problem) -> bool:
    """For a problem that the backend accepts. Runs the tests that are due, and warns of a failure."""
    name, device = backend.name, problem.device
    if is_due(name, device, kind_of(problem), backend.kernels(problem).variant(problem)):
        run_once(backend, problem)
        for reason in failed(name, device):
            _registry.forget_choices()
            warn_caller(f"attnmux's {name} backend is {reason}")
    return not failed(name, device) and _unproven_kernels_pass(backend, problem)


def _unproven_kernels_pass(backend: Backend, problem: Problem) -> bool:
    name, device, kind = backend.name, problem.device, backend.kernels(problem).unproven
    if kind is None or _device.architecture(device) in _PROVEN_IN_FULL:
        return True
    key = _key(name, device, kind, (problem.dtype, problem.head_dim, problem.value_dim))  # each has its own code
    if key not in _verdicts:
        with _device.outside_capture(device):
            _verdicts[key] = fault = _find_unproven_fault(backend, problem)
        if fault is not None:
            _verdicts[_key(name, device, kind)] = fault
            _registry.forget_choices()
            warn_caller(
                f"attnmux's {name} backend has its kernels for {kind} turned off on {device} because they failed "
                f"their self-test: {fault}"
            )
    return _verdicts[key] is None


def _arrangements(problem: Problem) -> list[Problem]:
    return [problem, *(problem.needing(each) for each in (Feature.BOOL_MASK, Feature.FLOAT_MASK, Feature.PACKED))]


def _find_unproven_fault(backend: Backend, problem: Problem) -> str | None:
    """Tries the problem's kernels on each arrangement that they serve: on few rows, and on more with score changes."""
    if Feature.MASK_GRADIENT in problem.features:
        faults = (
            _find_mask_gradient_fault(backend, problem, each) for each in dict.fromkeys((problem.dtype, torch.float32))
        )
        return next(filter(None, faults), None)
    if Feature.JVP in problem.features:
        return _find_jvp_fault(backend, Problem(*problem[:4]))
    kernels = backend.kernels(problem)
    bare = Problem(*problem[:4], decoding=problem.decoding, splitting=problem.splitting)
    few, keys = _DECODING_LENGTHS[0], _SPLIT_KEYS if problem.splitting else _DECODING_LENGTHS[1]
    for plain in _arrangements(bare):
        for case, queries in ((plain, few), (plain.needing(*SCORE_CHANGES & kernels.supports), _TALL_QUERIES)):
            if backend.kernels(case) is kernels and (fault := _find_fault(backend, case, (queries, keys))):
                return fault
    return None


def _of_kind(backend: Backend, plain: Problem, kind: str) -> Problem:
    """With as many of that kind's features as the backend has."""
    if kind not in (_FEATURES, _PACKED):
        return plain
    wanted = SCORE_CHANGES | {Feature.DROPOUT, Feature.PACKED if kind == _PACKED else Feature.FLOAT_MASK}
    return plain.needing(*wanted & backend.kernels(plain).supports)


def run_once(backend: Backend, problem: Problem) -> None:
    """Tests the kernels for the dtype and head dims of a problem that the backend accepts, and keeps the verdict."""
    plain, kind = Problem(problem.device, problem.dtype, problem.head_dim, problem.value_dim), kind_of(problem)
    dense = plain
    reads_cache = problem.cache_dtype is not None or problem.splitting
    if reads_cache and backend.refusals(plain):  # the kernels for caches have dtypes and widths of their own
        built = getattr(backend, "built", {})
        dense = Problem(problem.device, torch.bfloat16, *built.get("head_dims", [(64, 64)])[0])
    small = _of_kind(backend, dense, kind)
    with _device.outside_capture(problem.device):
        fault = _find_fault(backend, dense if backend.refusals(small) else small) or _find_decode_fault(backend, dense)
        if kind not in _DENSE_KINDS and problem.cache_dtype is not None:
            fault = fault or _find_paged_faults(backend, plain, problem.cache_dtype)
    for variant in (None, backend.kernels(problem).variant(problem)):
        _verdicts[_key(backend.name, problem.device, kind, variant)] = fault


def _find_decode_fault(backend: Backend, plain: Problem) -> str | None:
    decoding = plain._replace(decoding=True)
    has_own_kernels = backend.kernels(decoding) is not backend.kernels(plain)
    return (
        _find_fault(backend, decoding, _DECODING_LENGTHS)
        if has_own_kernels and not backend.refusals(decoding)
        else None
    )


def find_faults(backend: Backend, device: torch.device) -> list[str]:
    """Tests each dtype and common head dim that the backend accepts on the device."""
    dtypes, head_dims = (torch.bfloat16, torch.float16, torch.float32), (64, 128, 256)
    problems = [Problem(device, dtype, dim, dim) for dtype, dim in itertools.product(dtypes, head_dims)]

    def first_fault(plain: Problem) -> str | None:
        dense = dict.fromkeys(_of_kind(backend, plain, kind) for kind in _DENSE_KINDS)
        few = (*_arrangements(plain._replace(decoding=True)), plain._replace(splitting=True))
        biased = plain.needing(Feature.FLOAT_MASK, Feature.GRADIENTS, Feature.MASK_GRADIENT)
        special = {backend.kernels(each): each for each in (*few, biased) if not backend.refusals(each)}
        faults = itertools.chain(
            (_find_fault(backend, each) for each in dense if not backend.refusals(each)),
            [_find_decode_fault(backend, plain), _find_jvp_fault(backend, plain)],
            (_find_paged_faults(backend, plain, each) for each in (plain.dtype, *FP8_DTYPES)),
            (_find_unproven_fault(backend, each) for kernels, each in special.items() if kernels.unproven),
        )
        return next(filter(None, faults), None)

    return [fault for fault in map(first_fault, problems) if fault is not None]


def _extras(problem: Problem, queries: int, keys: int, device: torch.device) -> Extras:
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
        name: tensor.to(device) for feature in problem.features for name, tensor in by_feature.get(feature, {}).items()
    }
    return Extras(**used)


def _results(backend: Backend, call: Call, tensors: list[Tensor], problem: Problem) -> dict[str, Tensor]:
    kernels = backend.kernels(problem)
    query, key, value, grad_out = tensors
    extras = _extras(problem, query.shape[2], key.shape[2], query.device)
    out, stats = kernels.forward(call, query, key, value, extras, None, True)
    assert stats is not None
    results = {"the output": out, "the LSE": stats.sum(-1).nan_to_num(torch.nan, torch.inf, 0.0)}
    if Feature.GRADIENTS in problem.features:
        grads = kernels.backward(call, Saved(query, key, value, out, stats, extras), grad_out, None, False, False)
        results |= {"dQ": grads.query, "dK": grads.key, "dV": grads.value}
    return {name: result.cpu().double() for name, result in results.items()}


def _find_fault(backend: Backend, problem: Problem, lengths: tuple[int, int] | None = None) -> str | None:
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
        right=0 if Feature.CAUSAL in problem.features else OPEN,
        dropout_p=0.25 if Feature.DROPOUT in problem.features else 0.0,
        softcap=8.0 if Feature.SOFTCAP in problem.features else None,
        return_lse=True,
    )
    return _compare(
        backend, problem, lambda backend, convert: _results(backend, call, [*map(convert, tensors)], problem)
    )


def _find_mask_gradient_fault(backend: Backend, problem: Problem, mask_dtype: torch.dtype) -> str | None:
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


def _find_jvp_fault(backend: Backend, plain: Problem) -> str | None:
    """Causal, with enough keys for steps that need no mask."""
    problem = plain.needing(Feature.JVP, Feature.CAUSAL, Feature.BOTTOM_RIGHT)
    if backend.refusals(problem):
        return None
    head_dim, value_dim, keys = problem.head_dim, problem.value_dim, _DECODING_LENGTHS[1]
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


def _find_paged_faults(backend: Backend, plain: Problem, cache_dtype: torch.dtype) -> str | None:
    """The first of the prefill kernel, or else of the decode kernel."""
    prefill = plain.on_cache(cache_dtype).needing(Feature.CAUSAL, Feature.BOTTOM_RIGHT)
    if cache_dtype in FP8_DTYPES:
        prefill = prefill.needing(Feature.SCALED_CACHE)
    decoding = prefill._replace(decoding=True)
    problems = [prefill] if backend.kernels(decoding) is backend.kernels(prefill) else [prefill, decoding]
    faults = (_find_paged_fault(backend, each, cache_dtype) for each in problems if not backend.refusals(each))
    return next(filter(None, faults), None)


def _find_paged_fault(backend: Backend, problem: Problem, cache_dtype: torch.dtype) -> str | None:
    """Two sequences in shuffled pages, with NaN in the slots that they do not use, and a scale for each of K and V."""
    k_factor, v_factor = (0.75, 1.5) if Feature.SCALED_CACHE in problem.features else (1.0, 1.0)
    queries, keys = _DECODING_LENGTHS if problem.decoding else (_SHORT_LENGTH, _DECODING_LENGTHS[1])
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
    if (kind := kind_of(problem)) != _PLAIN:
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
