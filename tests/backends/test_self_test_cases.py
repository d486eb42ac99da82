"""The self-test on KV caches, when memory runs out, and while a graph is being captured."""

from dataclasses import replace

import pytest
import torch

from attnmux.backends import _device, _registry, _selftest
from attnmux.backends._kvcache import cache_of
from attnmux.backends._math.attention import Math
from attnmux.backends._math.kvcache import PAGED
from attnmux.problem import FP8_DTYPES, Problem

CPU = torch.device("cpu")
PROBLEM = Problem(CPU, torch.bfloat16, 64, 64)


class Portable(Math):
    """A backend whose kernels for a cache read what `misread` makes of the real one."""

    name = "cuda"

    def __init__(self, misread=lambda cache: cache):
        self.misread = misread

    def kernels(self, problem):
        return self

    def refusals(self, problem):
        return []

    def forward(self, call, query, key, value, extras, *rest):
        if extras.seq_lens is None:
            return super().forward(call, query, key, value, extras, *rest)
        cache = self.misread(cache_of(key, value, extras, call.k_factor, call.v_factor))
        extras = extras._replace(block_table=cache.block_table, seq_lens=cache.seq_lens)
        return PAGED.forward(replace(call, v_factor=cache.v_factor), query, cache.key, value, extras, *rest)


def in_order(cache):
    return cache._replace(block_table=cache.block_table.sort().values)


def unscaled(cache):
    return cache._replace(v_factor=1.0)


def other_format(cache):
    return cache._replace(key=cache.key.view(torch.float8_e4m3fnuz)) if cache.key.dtype in FP8_DTYPES else cache


def whole_pages(cache):
    return cache._replace(seq_lens=(cache.seq_lens + 15) // 16 * 16)


@pytest.fixture
def verdict(pretend):
    def run(backend, problem):
        pretend("sm_80", backend)
        assert _selftest.is_due("cuda", CPU, _selftest.kind_of(problem))
        _selftest.run_once(backend, problem)
        return " ".join(_selftest.failed("cuda", CPU))

    return run


def test_a_sound_kernel_passes_on_each_kind_of_cache(verdict):
    for problem in (PROBLEM, *map(PROBLEM.on_cache, (torch.bfloat16, *FP8_DTYPES))):
        assert verdict(Portable(), problem) == ""


@pytest.mark.parametrize(
    ("misread", "cache_dtype", "words"),
    [
        (in_order, torch.bfloat16, "through a block table, the output differs"),
        (whole_pages, torch.bfloat16, "through a block table, the output differs from math's by nan"),
        (unscaled, torch.float8_e5m2, "on a float8_e5m2 cache, the output differs"),
        (other_format, torch.float8_e4m3fn, "on a float8_e4m3fn cache, the output differs"),
    ],
)
def test_a_kernel_that_misreads_a_cache_fails(verdict, misread, cache_dtype, words):
    backend = Portable(misread)
    assert verdict(backend, PROBLEM) == ""
    assert words in verdict(backend, PROBLEM.on_cache(cache_dtype))
    assert "through a block table" in _selftest.find_faults(backend, CPU)[0]


@pytest.mark.parametrize("decoding", [False, True], ids=["prefill", "decode"])
def test_both_kernels_on_a_cache_are_tried(verdict, decoding):
    sound, faulty = Portable(), Portable(in_order)
    backend = Portable()
    backend.kernels = lambda problem: faulty if problem.decoding == decoding else sound
    words = f"through a block table{', decoding' * decoding}, the output differs"
    assert words in verdict(backend, PROBLEM.on_cache(torch.bfloat16)._replace(decoding=not decoding))


def test_head_dims_that_only_a_cache_may_have_pass(verdict):
    class Latent(Portable):
        def refusals(self, problem):
            return ["too wide"] if problem.head_dim > 256 and problem.cache_dtype is None else []

        def forward(self, call, query, key, value, extras, *rest):
            if extras.seq_lens is None and query.shape[-1] > 256:
                raise RuntimeError("no such kernel")
            return super().forward(call, query, key, value, extras, *rest)

    assert verdict(Latent(), Problem(CPU, torch.bfloat16, 576, 512).on_cache(torch.bfloat16)) == ""


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY",
        "hipErrorOutOfMemory",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_running_out_of_memory_outside_torchs_allocator_is_no_verdict(verdict, message):
    class Starved(Portable):
        def forward(self, *arguments):
            raise RuntimeError(message)

    with pytest.raises(torch.OutOfMemoryError):
        verdict(Starved(), PROBLEM)
    assert verdict(Portable(), PROBLEM) == ""


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "ck", "aotriton", "cudnn"])
def test_it_runs_beside_a_capture_and_leaves_the_graph_whole(monkeypatch, name):
    device, backend = torch.device("cuda", torch.cuda.current_device()), _registry.BACKENDS[name]
    if reasons := backend.unavailable(device):
        pytest.skip(reasons[0])
    monkeypatch.setattr(_selftest, "_verdicts", {})
    counter = torch.zeros((), device=device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        counter += 1
        _selftest.run_once(backend, PROBLEM._replace(device=device).on_cache(torch.float8_e4m3fn))
        assert _device.is_capturing(device)
        counter += 10
    assert list(_selftest._verdicts.values()) == [None]
    graph.replay()
    assert counter.item() == 11
