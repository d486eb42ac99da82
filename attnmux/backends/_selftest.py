"""A small forward and backward against `math`, for architectures on which our tests have never run."""

import functools
import itertools
import re
from collections.abc import Callable

import torch
from torch import Tensor

from attnmux.backends import _driver, _native, _slim
from attnmux.backends._cache import FP8_DTYPES, Cache, CacheKernels, PagedCall, PagedExtras
from attnmux.backends._interface import Backend, Call, Kernels, Saved
from attnmux.backends._math import Math
from attnmux.backends._math_cache import MathCache
from attnmux.backends._native_cache import NativeCache, native_kernels
from attnmux.problem import NO_EXTRAS, OPEN, Extras, Problem, stats_dtype

_PROVEN = ("cpu", "meta", "sm_90")
_HEADS, _TOKENS = 2, 75  # two heads on one key head, and more than one tile, the last of them ragged
_DECODING_LENGTHS = 3, 300  # enough keys to be cut and merged
_PAGES, _PAGE_SIZE, _SHORT_LENGTH = 41, 16, 21
# Of the largest value: several times a sound kernel's error, and far below that of a wrong layout or reduction.
_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-7, torch.float32: 2**-13, torch.float64: 2**-30}

# Calls of each kind run different code, so each has a test of its own.
PLAIN, FEATURES, PACKED = _DENSE_KINDS = "plain", "with a mask and score changes", "on packed sequences"
_PAGED = "through a block table"
_FP8_KINDS = {dtype: f"{_PAGED} on a {str(dtype).removeprefix('torch.')} cache" for dtype in FP8_DTYPES}
_KINDS = *_DENSE_KINDS, _PAGED, *_FP8_KINDS.values()

# Only torch's allocator raises OutOfMemoryError. The driver, cuDNN, cuBLAS and the host's allocator say it in words.
_OUT_OF_MEMORY = re.compile(
    r"out[ _]?of[ _]?memory|alloc(ation)?_failed|can't allocate memory|bad_alloc", re.IGNORECASE
)

# Gives results by name, from inputs that it first passes through its argument.
_Run = Callable[[Callable[[Tensor], Tensor]], dict[str, Tensor]]

# By backend, device and kind: why it failed, or None if it passed.
_verdicts: dict[tuple[str, torch.device, str], str | None] = {}


def kind_of(problem: Problem) -> str:
    if problem.cache_dtype is not None:
        return PLAIN if problem.writes_cache else _FP8_KINDS.get(problem.cache_dtype, _PAGED)
    if problem.varlen:
        return PACKED
    changes = problem.dropout or problem.softcap or problem.alibi or problem.sinks
    return FEATURES if changes or problem.mask_dtype is not None else PLAIN


def _key(name: str, device: torch.device, kind: str) -> tuple[str, torch.device, str]:
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return name, device, kind


def is_due(name: str, device: torch.device, kind: str = PLAIN) -> bool:
    return name != "math" and _native.architecture(device) not in _PROVEN and _key(name, device, kind) not in _verdicts


def failed(name: str, device: torch.device) -> list[str]:
    faults = [_verdicts.get(_key(name, device, kind)) for kind in _KINDS] if _verdicts else []
    return [f"turned off on {device} because it failed its self-test: {fault}" for fault in faults if fault is not None]


def _of_kind(backend: Backend, plain: Problem, kind: str) -> Problem:
    if kind not in (FEATURES, PACKED):
        return plain
    mask_dtype = plain.dtype if kind == FEATURES else None
    varied = plain._replace(
        mask_dtype=mask_dtype, dropout=True, softcap=True, alibi=True, sinks=True, varlen=kind == PACKED
    )
    return _slim.without_disabled(varied, backend.built) if isinstance(backend, _native.NativeBackend) else varied


def run_once(backend: Backend, problem: Problem) -> None:
    """Tests the kernels for the dtype and head dims of a problem that the backend accepts, and keeps the verdict."""
    plain, kind = Problem(problem.device, problem.dtype, problem.head_dim, problem.value_dim), kind_of(problem)
    if problem.writes_cache:  # which takes dtypes and widths that no attention kernel does
        built = backend.built if isinstance(backend, _native.NativeBackend) else {}
        plain = Problem(problem.device, torch.bfloat16, *built.get("head_dims", [(64, 64)])[0])
    small = _of_kind(backend, plain, kind)
    with _driver.outside_capture(problem.device):
        fault = _find_fault(backend, plain if backend.refusals(small) else small) or _find_decode_fault(backend, plain)
        if kind not in _DENSE_KINDS:
            fault = fault or _find_paged_fault(backend, plain._replace(cache_dtype=problem.cache_dtype))
    _verdicts[_key(backend.name, problem.device, kind)] = fault


def _find_decode_fault(backend: Backend, plain: Problem) -> str | None:
    kernels = native_kernels(backend)
    if kernels is None or not kernels.is_built or kernels.refusals(plain):
        return None
    return _find_fault(kernels, plain._replace(decoding=True))


def find_faults(backend: Backend, device: torch.device) -> list[str]:
    """Tests each dtype and common head dim that the backend accepts on the device."""
    dtypes, head_dims = (torch.bfloat16, torch.float16, torch.float32), (64, 128, 256)
    problems = [Problem(device, dtype, dim, dim) for dtype, dim in itertools.product(dtypes, head_dims)]

    def first_fault(plain: Problem) -> str | None:
        dense = [_of_kind(backend, plain, kind) for kind in _DENSE_KINDS]
        faults = itertools.chain(
            (_find_fault(backend, each) for each in dense if not backend.refusals(each)),
            [_find_decode_fault(backend, plain)],
            (_find_paged_fault(backend, plain._replace(cache_dtype=each)) for each in (plain.dtype, *FP8_DTYPES)),
        )
        return next(filter(None, faults), None)

    return [fault for fault in map(first_fault, problems) if fault is not None]


def _extras(problem: Problem, device: torch.device) -> Extras:
    if kind_of(problem) == PLAIN:
        return NO_EXTRAS
    index = torch.arange(_TOKENS, device="cpu")
    # Every third key is hidden, and the rest get a bias that is exact in any dtype.
    bias = ((index[:, None] + 2 * index) % 5 / 4).masked_fill(index % 3 == 1, -torch.inf)[None, None].to(problem.dtype)
    offsets = torch.tensor([0, 30, 30, _TOKENS - 2], dtype=torch.int32, device="cpu")
    per_head = torch.tensor([0.125, 0.5], dtype=torch.float32, device="cpu")
    rng_state = torch.tensor([2**40 + 1, 2**33 + 7], device="cpu")
    tensors = bias, per_head[None], per_head, rng_state, offsets, offsets
    used = problem.mask_dtype is not None, problem.alibi, problem.sinks, problem.dropout, problem.varlen, problem.varlen
    return Extras(*[each.to(device) if is_used else None for each, is_used in zip(tensors, used, strict=True)])


def _results(
    backend: Kernels, call: Call, tensors: list[Tensor], problem: Problem, with_gradients: bool
) -> dict[str, Tensor]:
    query, key, value, grad_out = tensors
    extras = _extras(problem, query.device)
    out, stats = backend.forward(call, query, key, value, extras, None, True)
    assert stats is not None
    results = {"the output": out, "the LSE": stats.sum(-1).nan_to_num(torch.nan, torch.inf, 0.0)}
    if with_gradients:
        grads = backend.backward(call, Saved(query, key, value, out, stats, extras), grad_out, None, False, False)
        results |= {"dQ": grads.query, "dK": grads.key, "dV": grads.value}
    return {name: result.cpu().double() for name, result in results.items()}


def _find_fault(backend: Backend | NativeCache, problem: Problem) -> str | None:
    causal = not (problem.decoding or backend.refusals(problem._replace(causal=True)))
    with_gradients = not (problem.decoding or backend.refusals(problem._replace(causal=causal, needs_grad=True)))
    queries, keys = _DECODING_LENGTHS if problem.decoding else (_TOKENS, _TOKENS)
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
        scale=head_dim**-0.5,
        left=OPEN,
        right=0 if causal else OPEN,
        bottom_right=False,
        dropout_p=0.25 if problem.dropout else 0.0,
        softcap=8.0 if problem.softcap else None,
        return_lse=True,
        deterministic=False,
        value_dim=value_dim,
    )

    def on(kernels: Kernels, convert: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        return _results(kernels, call, [*map(convert, tensors)], problem, with_gradients)

    return _compare(problem, functools.partial(on, Math()), functools.partial(on, backend))


def _find_paged_fault(backend: Backend, problem: Problem) -> str | None:
    """Two sequences in shuffled pages, with NaN in the slots that they do not use, and a scale for each of K and V."""
    native, cache_dtype = native_kernels(backend), problem.cache_dtype
    if native is None or cache_dtype is None or not native.is_built or native.refusals(problem):
        return None
    queries, keys = _DECODING_LENGTHS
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
    factors = (0.75, 1.5) if cache_dtype in FP8_DTYPES else (1.0, 1.0)
    call = PagedCall(problem.head_dim**-0.5, OPEN, 0, bottom_right=True, softcap=None, num_splits=0)

    def on(kernels: CacheKernels, convert: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        tokens = convert(query.to(problem.dtype))
        device = tokens.device
        cache = Cache(convert(key), convert(value), table.to(device), lengths.to(device), None, None, *factors)
        out = tokens.new_empty(*tokens.shape[:3], problem.value_dim)
        lse = tokens.new_empty(2, _HEADS, queries, dtype=stats_dtype(tokens.dtype))
        kernels.attend(call, tokens, cache, PagedExtras(), out, lse)
        return {"the output": out.cpu().double(), "the LSE": lse.cpu().double()}

    return _compare(problem, functools.partial(on, MathCache()), functools.partial(on, native))


def _compare(problem: Problem, reference: _Run, tested: _Run) -> str | None:
    case = f"{str(problem.dtype).removeprefix('torch.')} with head dim {problem.head_dim}"
    if (kind := kind_of(problem)) != PLAIN:
        case += f", {kind}"
    if problem.decoding:
        case += ", decoding"
    with torch.no_grad(), torch._C._DisableAutocast():
        # On the CPU, so that the verdict does not rest on the device that is in doubt.
        expected = reference(Tensor.double)
        try:
            actual = tested(lambda tensor: tensor.to(problem.device))
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernels
        except RuntimeError as error:
            if _OUT_OF_MEMORY.search(str(error)):
                raise torch.OutOfMemoryError(str(error)) from error
            return " ".join([case, "raised", *str(error).splitlines()[:1]])
    for name, exact in expected.items():
        difference = float((actual[name] - exact).abs().max())
        allowed = _TOLERANCES[problem.dtype] * float(exact.abs().max())
        if not difference <= allowed:
            return f"in {case}, {name} differs from math's by {difference:.3g}, where {allowed:.3g} is allowed"
    return None
