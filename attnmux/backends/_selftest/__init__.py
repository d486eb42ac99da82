"""A small forward and backward against `math`, for architectures on which our tests have never run."""

import itertools
from collections.abc import Hashable

import torch

from attnmux._warnings import warn_caller
from attnmux.backends import _device, _registry
from attnmux.backends._interface import Backend, Kernels
from attnmux.backends._selftest.kinds import (
    BIASED_CALLS,
    DENSE_KINDS,
    KINDS,
    PACKED_CALLS,
    PLAIN_CALLS,
    WITH_FEATURES,
    kind_of,
)
from attnmux.backends._selftest.probes import (
    DECODING_LENGTHS,
    find_bias_fault,
    find_distance_fault,
    find_fault,
    find_jvp_fault,
    find_mask_gradient_fault,
    find_paged_fault,
    find_tile_mask_fault,
)
from attnmux.problem import FP8_DTYPES, SCORE_CHANGES, Feature, Problem

_PROVEN = ("cpu", "meta", "sm_90")
_TALL_QUERIES = 21  # whose rows several of the decode kernel's warps share
_SPLIT_KEYS = 2100  # enough for the prefill kernels to cut them

# By backend, device, kind and variant: why it failed, or None if it passed. With no variant, the kind's latest.
_verdicts: dict[tuple[str, torch.device, str, Hashable], str | None] = {}


def _key(
    name: str, device: torch.device, kind: str, variant: Hashable = None
) -> tuple[str, torch.device, str, Hashable]:
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return name, device, kind, variant


def is_due(name: str, device: torch.device, kind: str = PLAIN_CALLS, variant: Hashable = None) -> bool:
    is_proven = name == "math" or _device.architecture(device) in _PROVEN
    return not is_proven and _key(name, device, kind, variant) not in _verdicts


def failed(name: str, device: torch.device) -> list[str]:
    faults = [_verdicts.get(_key(name, device, kind)) for kind in KINDS] if _verdicts else []
    return [f"turned off on {device} because it failed its self-test: {fault}" for fault in faults if fault is not None]


def out_of_use(name: str, device: torch.device) -> list[str]:
    """Why a backend is turned off: by the user, or by its verdict."""
    return _registry.turned_off(name) + failed(name, device)


def is_withdrawn(name: str, kernels: Kernels, device: torch.device) -> bool:
    """Whether these kernels of a backend have failed their own test. That leaves its others in use."""
    return kernels.own_test is not None and _verdicts.get(_key(name, device, kernels.own_test)) is not None


def passes(backend: Backend, problem: Problem) -> bool:
    """For a problem that the backend accepts. Runs the tests that are due, and warns of a failure."""
    name, device = backend.name, problem.device
    if is_due(name, device, kind_of(problem), backend.kernels(problem).variant(problem)):
        run_once(backend, problem)
        for reason in failed(name, device):
            _registry.forget_choices()
            warn_caller(f"attnmux's {name} backend is {reason}")
    return not failed(name, device) and _passes_own_test(backend, problem)


def _passes_own_test(backend: Backend, problem: Problem) -> bool:
    name, device, kind = backend.name, problem.device, backend.kernels(problem).own_test
    if kind is None or _device.architecture(device) in _PROVEN:
        return True
    key = _key(name, device, kind, (problem.dtype, problem.head_dim, problem.value_dim))  # each has its own code
    if key not in _verdicts:
        with _device.outside_capture(device):
            _verdicts[key] = fault = _find_own_fault(backend, problem)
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


def _find_own_fault(backend: Backend, problem: Problem) -> str | None:
    """Tries the problem's kernels on each arrangement that they serve: on few rows, and on more with score changes."""
    kernels, plain = backend.kernels(problem), Problem(*problem[:4])
    if kernels.own_test == BIASED_CALLS:
        return find_bias_fault(backend, plain)
    if kernels.own_test == Feature.DISTANCE_BIAS.words:
        return find_distance_fault(backend, plain)
    if kernels.own_test == Feature.MAX_LOGIT.words:
        return find_fault(backend, plain.needing(Feature.MAX_LOGIT))
    if Feature.MASK_GRADIENT in problem.features:
        faults = (
            find_mask_gradient_fault(backend, problem, each) for each in dict.fromkeys((problem.dtype, torch.float32))
        )
        return next(filter(None, faults), None)
    if Feature.TILE_MASK in problem.features:
        return find_tile_mask_fault(backend, plain)
    if Feature.JVP in problem.features:
        return find_jvp_fault(backend, plain)
    bare = plain._replace(decoding=problem.decoding, splitting=problem.splitting)
    few, keys = DECODING_LENGTHS[0], _SPLIT_KEYS if problem.splitting else DECODING_LENGTHS[1]
    for each in _arrangements(bare):
        for case, queries in ((each, few), (each.needing(*SCORE_CHANGES & kernels.supports), _TALL_QUERIES)):
            if backend.kernels(case) is kernels and (fault := find_fault(backend, case, (queries, keys))):
                return fault
    return None


def _of_kind(backend: Backend, plain: Problem, kind: str) -> Problem:
    """With as many of that kind's features as the backend has."""
    if kind not in (WITH_FEATURES, PACKED_CALLS):
        return plain
    wanted = SCORE_CHANGES | {Feature.DROPOUT, Feature.PACKED if kind == PACKED_CALLS else Feature.FLOAT_MASK}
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
    small = dense if backend.refusals(small) else small
    with _device.outside_capture(problem.device):
        fault = find_fault(backend, small) or _find_decode_fault(backend, dense)
        if problem.splitting and backend.splits_keys:
            fault = fault or find_fault(backend, small, (DECODING_LENGTHS[0], _SPLIT_KEYS))
        if kind not in DENSE_KINDS and problem.cache_dtype is not None:
            fault = fault or _find_paged_faults(backend, plain, problem.cache_dtype)
    for variant in (None, backend.kernels(problem).variant(problem)):
        _verdicts[_key(backend.name, problem.device, kind, variant)] = fault


def _find_decode_fault(backend: Backend, plain: Problem) -> str | None:
    decoding = plain._replace(decoding=True)
    has_own_kernels = backend.kernels(decoding) is not backend.kernels(plain)
    return (
        find_fault(backend, decoding, DECODING_LENGTHS) if has_own_kernels and not backend.refusals(decoding) else None
    )


def find_faults(backend: Backend, device: torch.device) -> list[str]:
    """Tests each dtype and common head dim that the backend accepts on the device."""
    dtypes, head_dims = (torch.bfloat16, torch.float16, torch.float32), (64, 128, 256)
    problems = [Problem(device, dtype, dim, dim) for dtype, dim in itertools.product(dtypes, head_dims)]

    def first_fault(plain: Problem) -> str | None:
        dense = dict.fromkeys(_of_kind(backend, plain, kind) for kind in DENSE_KINDS)
        few = (*_arrangements(plain._replace(decoding=True)), plain._replace(splitting=True))
        biased = plain.needing(Feature.FLOAT_MASK, Feature.GRADIENTS, Feature.MASK_GRADIENT)
        others = biased, *map(plain.needing, (Feature.TILE_MASK, Feature.DISTANCE_BIAS, Feature.MAX_LOGIT))
        special = {backend.kernels(each): each for each in (*few, *others) if not backend.refusals(each)}
        faults = itertools.chain(
            (find_fault(backend, each) for each in dense if not backend.refusals(each)),
            [_find_decode_fault(backend, plain), find_jvp_fault(backend, plain)],
            (_find_paged_faults(backend, plain, each) for each in (plain.dtype, *FP8_DTYPES)),
            (_find_own_fault(backend, each) for kernels, each in special.items() if kernels.own_test),
        )
        return next(filter(None, faults), None)

    return [fault for fault in map(first_fault, problems) if fault is not None]


def _find_paged_faults(backend: Backend, plain: Problem, cache_dtype: torch.dtype) -> str | None:
    """The first of the prefill kernel, or else of the decode kernel."""
    prefill = plain.on_cache(cache_dtype).needing(Feature.CAUSAL, Feature.BOTTOM_RIGHT)
    if cache_dtype in FP8_DTYPES:
        prefill = prefill.needing(Feature.SCALED_CACHE)
    decoding = prefill._replace(decoding=True)
    problems = [prefill] if backend.kernels(decoding) is backend.kernels(prefill) else [prefill, decoding]
    faults = (find_paged_fault(backend, each, cache_dtype) for each in problems if not backend.refusals(each))
    return next(filter(None, faults), None)
