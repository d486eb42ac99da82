"""Choosing by timing by default, on stand-in GPUs and a clock that only their backends move."""

import contextlib
import itertools
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import assert_same, qkv, served_by, with_gradients
from stand_ins import server, start_another_process
from torch.utils.checkpoint import checkpoint

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import _device, _order, _registry, _selftest
from attnmux.cli import _run, main
from attnmux.compat.flash_attn import flash_attn_qkvpacked_func
from attnmux.dispatch.planning import timing, timing_file
from attnmux.problem import Problem

CPU = torch.device("cpu")


def run_out():
    raise torch.OutOfMemoryError


def find_no_plan():
    raise RuntimeError("no plan\nand a long backtrace")


def starve_cudnn():
    raise RuntimeError("CUDNN_STATUS_ALLOC_FAILED")


each_failure = pytest.mark.parametrize("fail", [run_out, starve_cudnn, find_no_plan])


@contextlib.contextmanager
def reported_once(fail):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    message = "attnmux's torch backend failed on a call that it accepts, and loses that kind of call: no plan"
    assert [str(each.message) for each in caught] == [message] * (fail is find_no_plan)


@pytest.mark.parametrize(
    ("architecture", "milliseconds", "expected"),
    [
        ("sm_80", {"cuda": 3, "torch": 1}, "torch"),
        ("sm_80", {"cuda": 3, "aotriton": 2.75, "torch": 2.8}, "cuda"),
        ("sm_80", {"cuda": 3, "aotriton": 2, "torch": 1.9}, "aotriton"),
        ("sm_100", {"cuda": 1, "cudnn": 1.05}, "cudnn"),
        ("gfx942", {"aotriton": 3, "ck": 1}, "ck"),
        ("sm_90", {"cuda": 3, "torch": 1}, "torch"),
    ],
    ids=str,
)
def test_only_a_clearly_faster_backend_displaces_an_earlier_one(gpu, architecture, milliseconds, expected):
    gpu(architecture, **milliseconds)
    explanation = attnmux.explain(*qkv(CPU))
    assert server() == explanation.backend == expected
    assert explanation.times == pytest.approx({name: each / 1000 for name, each in milliseconds.items()})


def test_what_hopper_serves_is_not_timed_nor_is_the_cpu(gpu, pretend):
    backends = gpu("sm_90", hopper=9, cuda=3, torch=1)
    assert server() == "hopper" and not backends["torch"].runs and not _registry.watches
    attnmux.backends.enable("hopper", False)
    assert server() == "torch"
    pretend("cpu")
    assert server() == "cuda"


@pytest.fixture
def h100(gpu):
    """With the dtypes and head dims that the real `hopper` takes."""

    def install(**milliseconds):
        backends = gpu("sm_90", hopper=9, **milliseconds)
        backends["hopper"].refuses = lambda problem: problem.dtype == torch.float32 or problem.head_dim > 256
        return backends

    return install


@pytest.mark.parametrize("refused", [{"dtype": torch.float32}, {"dtype": torch.bfloat16, "dim": 384}], ids=str)
@pytest.mark.parametrize("faster", ["aotriton", "torch"])
@pytest.mark.parametrize("grad", [False, True])
def test_what_hopper_refuses_is_timed(h100, refused, faster, grad):
    h100(**{"aotriton": 2, "torch": 2, faster: 1})
    tensors = qkv(CPU, grad=grad, **refused)
    explanation = attnmux.explain(*tensors)
    assert server(*tensors) == explanation.backend == faster and next(iter(explanation.times)) == faster
    assert server(*qkv(CPU, dtype=torch.bfloat16, grad=grad)) == "hopper" and len(timing_file.read(CPU)) == 1


def test_what_keeps_a_fixed_order_beside_hopper(h100):
    h100(aotriton=3, torch=1)
    assert server(backend=["aotriton", "torch"]) == server(deterministic=True) == "aotriton"
    assert server() == "torch"
    torch.use_deterministic_algorithms(True)
    try:
        assert server() == "aotriton"
    finally:
        torch.use_deterministic_algorithms(False)
    assert server() == "torch"
    attnmux.backends.benchmark = False
    assert server() == "aotriton"


def test_a_paged_call_that_hopper_refuses_costs_later_calls_no_host_time(h100):
    h100(cuda=1)
    cache = torch.randn(2, 16, 2, 16)
    with served_by("cuda"):
        attnmux.paged_attention(torch.randn(2, 1, 2, 16), cache, cache, None, torch.tensor([16, 9]))
    assert not _registry.watches


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ({"dim": 384, "dtype": torch.bfloat16}, {}, "torch"),
        ({"dim": 384, "dtype": torch.bfloat16, "grad": True}, {}, "aotriton"),
        ({"dim": 384, "dtype": torch.bfloat16}, {"window": (3, 3)}, "aotriton"),
        ({"dim": 256, "dtype": torch.bfloat16}, {}, "hopper"),
        ({"dim": 136}, {}, "aotriton"),
        ({"dim": 136, "queries": 1, "keys": 256}, {}, "aotriton"),
        ({"dim": 64, "queries": 1, "keys": 256}, {}, "torch"),
    ],
    ids=str,
)
def test_with_no_timing_torch_comes_first_where_it_was_measured_faster(h100, pretend, shape, options, expected):
    h100(aotriton=1, torch=1)
    attnmux.backends.benchmark = False
    assert server(*qkv(CPU, **shape), **options) == expected
    pretend("sm_80")
    assert attnmux.explain(*qkv(CPU, **shape), **options).backend != "torch"


@pytest.mark.parametrize(
    ("shape", "has_bias", "expected"),
    [
        ((256, 8, 16, 64), False, "aotriton"),
        ((255, 8, 16, 64), False, "hopper"),
        ((256, 8, 17, 64), False, "hopper"),
        ((256, 8, 16, 72), False, "hopper"),
        ((256, 8, 16, 64), True, "hopper"),
    ],
    ids=str,
)
def test_very_many_tiny_heads_get_a_warp_each(h100, shape, has_bias, expected):
    h100(aotriton=1)
    query = torch.empty(shape, dtype=torch.bfloat16)
    bias = torch.zeros(shape[2], shape[2], dtype=torch.bfloat16, requires_grad=True) if has_bias else None
    assert attnmux.explain(query, query, query, attn_mask=bias).backend == expected


def test_doctor_and_run_say_what_is_timed_beside_hopper(h100, capsys):
    h100(aotriton=3, torch=1)
    assert main(["doctor"]) == 0
    assert "Timing chooses among these, for the calls that hopper refuses\n" in capsys.readouterr().out
    problem = Problem(CPU, torch.float32, 64, 64)
    assert _run._passed_over("torch", problem)[:2] == ["hopper: cannot", "aotriton: accepts, but was slower"]
    assert _run._passed_over("torch", problem._replace(decoding=True)) == ["hopper: cannot"]


def test_a_call_that_one_backend_accepts_is_not_timed(gpu):
    backends = gpu(cuda=3)
    assert server() == "cuda" and backends["cuda"].runs == {"forward": 1}


def test_what_keeps_a_fixed_order(gpu, monkeypatch):
    gpu("gfx942", aotriton=3, ck=2, torch=1)
    assert server() == "torch"
    assert server(backend=["aotriton", "torch"]) == server(deterministic=True) == "aotriton"
    with attnmux.backends.sdpa_kernel(["ck", "torch"]):
        assert server() == "ck"
    for switch, on, off, expected in [
        (attnmux.backends.preferred_rocm_fa_library, "aotriton", "default", "aotriton"),
        (attnmux.backends.preferred_rocm_fa_library, "ck", "default", "ck"),
        (torch.backends.cuda.preferred_rocm_fa_library, "ck", "default", "ck"),
        (torch.use_deterministic_algorithms, True, False, "aotriton"),
        (torch._C._set_cudnn_deterministic, True, False, "aotriton"),
        (lambda value: setattr(attnmux.backends, "benchmark", value), False, None, "aotriton"),
    ]:
        switch(on)
        try:
            assert server() == expected
        finally:
            switch(off)
        assert server() == "torch"
    monkeypatch.setattr(_order, "_named_by_environment", ["aotriton", "torch"])
    _registry.forget_choices()
    assert server() == "aotriton"


@pytest.mark.parametrize(("word", "expected"), [("", None), ("1", True), ("Off", False)])
def test_the_variable(monkeypatch, word, expected):
    monkeypatch.setenv("ATTNMUX_BENCHMARK", word)
    assert attnmux.backends._benchmark_by_environment() is expected
    monkeypatch.setenv("ATTNMUX_BENCHMARK", "fast")
    with pytest.raises(ValueError, match="ATTNMUX_BENCHMARK must be 1 or 0, got 'fast'"):
        attnmux.backends._benchmark_by_environment()


def test_a_slow_start_and_a_hiccup_decide_nothing(gpu):
    uneven = itertools.chain([5000, 900], itertools.repeat(2))
    gpu(cuda=lambda: next(uneven), torch=3)
    assert server() == "cuda"


@pytest.mark.parametrize(
    ("milliseconds", "runs"), [((200, 210), [2, 2]), ((2, 2), [6, 6]), ((2, 2, 9), [6, 6, 3]), ((0.01, 0.01), [42, 42])]
)
def test_a_race_is_short(gpu, milliseconds, runs):
    backends = gpu(**dict(zip(("cuda", "aotriton", "torch"), milliseconds, strict=False)))
    attnmux.explain(*qkv(CPU, 2, 2))
    assert [each.runs["forward"] for each in backends.values()] == runs


def test_kinds_tell_apart_what_changes_a_backends_speed(gpu):
    gpu(cuda=3, torch=1)
    for shape in [(24, 40), (1, 1, 24, 40), (2, 1, 1, 40), (4, 24, 40)]:
        server(*qkv(CPU), torch.zeros(shape))
    server(*qkv(CPU, 17, 64, kv_heads=2), window=(5, 0), enable_gqa=True)
    assert [kind.removeprefix("float32 d16:16 heads=8 ") for kind, _ in timing_file.read(CPU)] == [
        *(f"group=1 queries=32 keys=64 float_mask unequal mask=float32:{axes}" for axes in ("11QK", "B11K", "1HQK")),
        "group=2 queries=32 keys=64 left=8 right=0 causal window unequal",
    ]


def test_a_backend_that_compiles_each_shape_gets_only_a_few_and_keeps_them(gpu):
    backends = gpu(cuda=3, cudnn=1, torch=2)
    backends["cudnn"].compiles_each_shape = True
    lengths = [40, 50, 34, 60, 45, 41, 63]
    for _ in range(2):
        assert [server(*qkv(CPU, keys=keys)) for keys in lengths] == ["cudnn"] * 4 + ["torch"] * 3
    assert [attnmux.explain(*qkv(CPU, keys=keys)).backend for keys in (50, 51)] == ["cudnn", "torch"]


@each_failure
def test_a_backend_that_fails_while_timed_loses_in_this_process_alone(gpu, clock, fail):
    gpu(cuda=3, torch=fail)
    with reported_once(fail):
        assert server() == server(*qkv(CPU, keys=100)) == "cuda"
    clock.milliseconds["torch"]["out"] = 1
    _registry.forget_choices()
    assert server() == "cuda"
    start_another_process()
    assert server() == "torch"


def test_no_room_for_any_backward_or_for_a_self_test_fails_no_call(gpu, clock, monkeypatch):
    gpu(cuda=3, torch=1)
    clock.milliseconds["cuda"]["query"] = clock.milliseconds["torch"]["query"] = run_out
    assert server(*qkv(CPU, grad=True)) == "cuda"
    clock.milliseconds["cuda"]["query"] = 0
    monkeypatch.setattr(_selftest, "_PROVEN", ())
    assert server() == "cuda" and not timing_file.read(CPU)


@pytest.mark.parametrize("result", ["out", "query"])
@each_failure
def test_the_usual_backend_takes_over_from_a_winner_that_fails(gpu, clock, result, fail):
    def two_layers(query, key, value):
        return sdpa(sdpa(query, key, value), key, value)

    backends, tensors = gpu(cuda=3, torch=1), qkv(CPU, grad=True)
    expected = with_gradients(two_layers, tensors)
    clock.milliseconds["torch"][result] = fail
    backends["torch"].runs.clear()
    with reported_once(fail):
        for name in ("cuda" if result == "out" else "torch", "cuda"):
            with served_by(name, 2):
                assert_same(with_gradients(two_layers, tensors), expected)
    assert backends["torch"].runs == ({"forward": 1} if result == "out" else {"forward": 2, "backward": 1})
    explanation = attnmux.explain(*tensors)
    assert explanation.backend == "cuda" and "torch" not in explanation.times
    clock.milliseconds["torch"][result] = 1
    assert server() == "torch"  # another kind
    start_another_process()
    assert server(*tensors) == "torch"


@pytest.mark.parametrize("route", ["compiled", "packed", "reshaped"])
def test_record_names_the_backend_that_served_on_every_route(gpu, clock, route):
    gpu(cuda=3, torch=1)
    tensors, offsets = qkv(CPU, 40), torch.tensor([0, 1, 4])
    attend = {
        "compiled": lambda: torch.compile(sdpa, backend="aot_eager", fullgraph=True)(*tensors),
        "packed": lambda: attnmux.varlen_attention(*(each[0] for each in tensors), offsets, offsets, 3, 3),
        "reshaped": lambda: sdpa(*(each[0] for each in tensors)),
    }[route]
    with attnmux.record() as calls:
        attend()
        clock.milliseconds["torch"]["out"] = run_out
        attend()
    assert calls == {"torch": 1, "cuda": 1}


def test_a_failed_winners_memory_is_free_for_the_usual_backend(gpu, clock):
    def allocate_and_run_out():
        scratch = torch.empty(8)
        held.append(weakref.ref(scratch))
        raise torch.OutOfMemoryError

    gpu(cuda=3, torch=1)
    server()
    held = []
    clock.milliseconds["torch"]["out"] = allocate_and_run_out
    clock.milliseconds["cuda"]["out"] = lambda: held.append(held.pop()()) or 0
    assert server() == "cuda" and held == [None]


@pytest.mark.parametrize("cause", ["lost device", "bad value", "both fail"])
def test_an_error_that_is_not_the_winners_fault_comes_out_and_changes_nothing(gpu, clock, monkeypatch, cause):
    def fail(*_):
        raise error

    backends = gpu(cuda=3, torch=1)
    server()
    backends["cuda"].runs.clear()
    error = {"lost device": torch.AcceleratorError(), "bad value": ValueError(), "both fail": RuntimeError()}[cause]
    with monkeypatch.context() as patch, reported_once(None), attnmux.record() as calls:
        patch.setitem(clock.milliseconds["torch"], "out", fail if cause == "bad value" else find_no_plan)
        if cause == "lost device":
            patch.setattr(_device, "wait", fail)
        if cause == "both fail":
            patch.setitem(clock.milliseconds["cuda"], "out", fail)
        with pytest.raises(type(error)) as caught:
            sdpa(*qkv(CPU))
    assert caught.value is error and (cause == "bad value" or "no plan" in str(error.__context__))
    assert not calls and bool(backends["cuda"].runs) == (cause == "both fail")
    assert server() == "torch"


def test_a_winner_that_fails_during_a_capture_is_replaced_with_no_wait(gpu, clock, monkeypatch):
    gpu(cuda=3, torch=1)
    server()
    monkeypatch.setattr(_device, "is_capturing", lambda device: True)
    monkeypatch.setattr(_device, "wait", lambda device: pytest.fail("waited during a capture"))
    clock.milliseconds["torch"]["out"] = run_out
    assert server() == "cuda"


def test_the_winner_writes_stacked_gradients_in_place(gpu, monkeypatch):
    backends, written = gpu(cuda=3, torch=1), []
    monkeypatch.setattr(backends["torch"], "backward_into", lambda into, *rest: written.append(into), raising=False)
    stacked = torch.randn(2, 16, 3, 2, 16, requires_grad=True)
    (grad,) = torch.autograd.grad(flash_attn_qkvpacked_func(stacked).sum(), stacked)
    assert [into.query.data_ptr() for into in written] == [grad.data_ptr()]


def test_a_wrong_backend_does_not_win_in_this_process_or_the_next(gpu, monkeypatch):
    backends = gpu(cuda=3, aotriton=2, torch=1)
    backends["torch"].spoil = lambda name, result: result.add_(1)
    monkeypatch.setattr(_selftest, "_PROVEN", ())
    for _ in range(2):
        with pytest.warns(UserWarning, match="torch backend is turned off"):
            assert server() == "aotriton"
        start_another_process()
        _selftest._verdicts.clear()
    assert len(timing_file.read(CPU)) == 1


def test_a_capture_uses_known_times_and_measures_none(gpu, monkeypatch):
    backends = gpu(cuda=3, torch=1)
    server()
    start_another_process()
    monkeypatch.setattr(_device, "is_capturing", lambda device: True)
    monkeypatch.setattr(_device, "wait", lambda device: pytest.fail("waited during a capture"))
    backends["cuda"].runs.clear()
    assert [server(*qkv(CPU, keys=keys)) for keys in (100, 40)] == ["cuda", "torch"]
    assert backends["cuda"].runs == {"forward": 1}


@pytest.mark.parametrize("wrap", ["eager", "compiled", "checkpoint"])
def test_the_first_call_is_like_the_second(gpu, wrap):
    def attend(*tensors):
        return sdpa(*tensors, dropout_p=0.5) * torch.rand(())

    def train():
        torch.manual_seed(0)
        with served_by("torch", 2 if wrap == "checkpoint" else 1):
            return *with_gradients(function, tensors), torch.get_rng_state(), *(each.clone() for each in tensors)

    gpu(cuda=3, torch=1)
    function = {
        "eager": attend,
        "compiled": torch.compile(attend, backend="aot_eager", fullgraph=True),
        "checkpoint": lambda *tensors: checkpoint(attend, *tensors, use_reentrant=False),
    }[wrap]
    tensors = [*qkv(CPU, grad=True), torch.zeros(24, 40, requires_grad=True)]
    assert all(map(torch.equal, train(), train()))
    kind, _ = timing_file.read(CPU)[-1]  # compiled, only backward knows of the mask's gradient
    assert "dropout float_mask gradients mask_gradient" in kind


def test_threads_that_meet_a_kind_together_time_it_once(gpu):
    backends, together = gpu(cuda=3, torch=2), threading.Barrier(4, timeout=60)
    with served_by("torch", 4), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tensors: (together.wait(), sdpa(*tensors)), [qkv(CPU)] * 4))
    assert len(timing_file.read(CPU)) == 1 and backends["cuda"].runs == {"forward": 6}


@pytest.fixture
def unmeasured_gpu(no_times):
    attnmux.backends.enable("hopper", False)
    attnmux.backends.benchmark = None
    yield torch.device("cuda", torch.cuda.current_device())
    _registry.forget_choices()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.5}], ids=str)
def test_a_real_gpu_is_timed_once_and_without_a_trace(unmeasured_gpu, monkeypatch, options):
    def train():
        torch.manual_seed(0)
        with attnmux.record() as calls:
            results = with_gradients(lambda *tensors: sdpa(*tensors, **options), tensors)
        return results, calls, torch.cuda.get_rng_state()

    tensors = qkv(unmeasured_gpu, 512, 512, dim=64, grad=True)
    first, calls, state = train()
    ((_, times),) = timing_file.read(unmeasured_gpu)
    assert len(times) > 1 and set(calls) <= set(times)
    start_another_process()
    monkeypatch.setattr(timing, "measure", lambda *_: pytest.fail("timed again"))
    second, later_calls, later_state = train()
    assert torch.equal(first[0], second[0]) and calls == later_calls and torch.equal(state, later_state)
    attnmux.backends.benchmark = False
    assert_same(first, train()[0])


@pytest.mark.gpu
def test_a_real_capture_after_a_warm_up_has_the_winner(unmeasured_gpu):
    tensors = qkv(unmeasured_gpu, 512, 512, dim=64)
    expected = sdpa(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, untimed = sdpa(*tensors), sdpa(*tensors, is_causal=True)
    graph.replay()
    assert torch.equal(out, expected) and len(timing_file.read(unmeasured_gpu)) == 1
    assert_same([untimed], [sdpa(*tensors, is_causal=True)])


@pytest.mark.gpu
def test_a_real_gpu_with_room_only_for_the_call(unmeasured_gpu):
    tensors = qkv(unmeasured_gpu, 8192, 8192, batch=4, heads=16, kv_heads=16, dim=128, grad=True)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2 * tensors[0].nbytes  # for the output, but not for three gradients
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(unmeasured_gpu).total_memory)
    try:
        with attnmux.record() as calls:
            sdpa(*tensors, softcap=30.0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert calls.total() == 1 and not timing_file.read(unmeasured_gpu)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 192), (torch.float32, 512)], ids=str)
def test_a_real_call_that_hopper_refuses_is_timed(unmeasured_gpu, dtype, dim):
    attnmux.backends.enable("hopper", True)
    if not {"hopper", "aotriton"} <= set(attnmux.backends.available(unmeasured_gpu)):
        pytest.skip("needs hopper and aotriton")
    sdpa(*qkv(unmeasured_gpu, 512, 512, dim=64))
    tensors = qkv(unmeasured_gpu, 512, 512, dim=dim, dtype=dtype)
    assert_same([sdpa(*tensors)], [sdpa(*tensors, backend="math")])
    ((_, times),) = timing_file.read(unmeasured_gpu)
    assert [*times] == ["aotriton", "torch"]
