"""The choice of backend, the user's say in it, and what is reported about it."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import assert_same, fused_backend, qkv, served_by, with_gradients
from stand_ins import StandIn

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import _registry, sdpa_kernel
from attnmux.dispatch.planning import select
from attnmux.problem import Feature, Problem

CPU = torch.device("cpu")


@pytest.fixture
def never_warned(monkeypatch):
    monkeypatch.setattr(select, "_warned", set())
    monkeypatch.delenv("ATTNMUX_STRICT", raising=False)


def test_public_names():
    families = ("flash", "mem_efficient", "cudnn", "math")
    assert set(attnmux.backends.__all__) == {
        *("available", "benchmark", "build_info", "enable", "sdpa_kernel"),
        *("preferred_rocm_fa_library", "is_ck_sdpa_available"),
        *(name for family in families for name in (f"enable_{family}_sdp", f"{family}_sdp_enabled")),
    }
    assert all(hasattr(attnmux, name) for name in attnmux.__all__)


def test_explain_lists_every_reason_and_runs_nothing():
    with attnmux.record() as calls:
        explanation = attnmux.explain(*qkv(CPU), dropout_p=0.1, softcap=5.0, window=(2, 2))
    assert not calls
    assert explanation.backend == "math"
    assert explanation.refusals["torch"] == [f"does not support {name}" for name in ("windows", "dropout", "softcap")]
    assert "needs bfloat16 or float16, got float32" in explanation.refusals["hopper"]
    assert str(explanation).splitlines()[-1].split() == ["math", "chosen"]


def test_no_backend_error_lists_every_backends_reasons():
    arguments = {"softcap": 5.0, "backend": ["hopper", "torch"]}
    explanation = attnmux.explain(*qkv(CPU), **arguments)
    assert explanation.backend is None
    with pytest.raises(NotImplementedError) as raised:
        sdpa(*qkv(CPU), **arguments)
    assert raised.type is attnmux.NoBackendError
    assert set(explanation.refusals) == set(_registry.BACKENDS)
    for name, reasons in explanation.refusals.items():
        assert f"{name}: {'; '.join(reasons)}" in str(raised.value)


def test_a_band_that_hides_nothing_is_no_reason_to_refuse():
    with served_by("torch", 2):
        sdpa(*qkv(CPU, queries=1), is_causal=True, causal_align="bottom_right")
        sdpa(*qkv(CPU), window=(2**70, 39))


def test_blocks_nest_and_restore(device):
    tensors, fused = qkv(device), fused_backend(device)
    with sdpa_kernel(["math", fused]):
        with pytest.raises(KeyError), sdpa_kernel(fused):
            with served_by(fused):
                sdpa(*tensors)
            raise KeyError
        with served_by("math"):
            sdpa(*tensors)
        with served_by(fused):
            sdpa(*tensors, backend=fused)
    with served_by(fused):
        sdpa(*tensors)


def test_block_as_decorator():
    with served_by("math"):
        sdpa_kernel("math")(sdpa)(*qkv(CPU))


def test_enable_reaches_cached_plans():
    tensors = qkv(CPU)
    sdpa(*tensors)
    attnmux.backends.enable("torch", False)
    try:
        assert attnmux.backends.available("cpu") == ["math"]
        with served_by("math"):
            sdpa(*tensors)
        with pytest.raises(attnmux.NoBackendError, match="torch: turned off"):
            sdpa(*tensors, backend="torch")
    finally:
        attnmux.backends.enable("torch", True)
    assert attnmux.backends.available("cpu") == ["torch", "math"]
    with served_by("torch"):
        sdpa(*tensors)


def test_records_nest_and_count_forward_calls():
    tensors = qkv(CPU, grad=True)
    with attnmux.record() as outer:
        with attnmux.record() as inner:
            sdpa(*tensors).sum().backward()
        sdpa(*tensors, backend="math")
    sdpa(*tensors)
    assert (inner, outer) == ({"torch": 1}, {"torch": 1, "math": 1})


def test_only_an_unasked_fall_to_math_on_a_gpu_is_a_fallback():
    problem = Problem(torch.device("cuda:0"), torch.float64, 64, 64)
    assert "needs bfloat16 or float16, got float64" in select.choose(problem).fallback["hopper"]
    assert select.choose(problem._replace(allowed="hopper,math")).fallback is None
    assert select.choose(problem._replace(device=CPU).needing(Feature.SOFTCAP)).fallback is None


def test_fallback_warns_once_for_each_reason(never_warned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for reasons in (["first"], ["first"], ["first", "second"], ["second"]):
            select.report_fallback({"hopper": reasons})
    assert [str(each.message).splitlines()[1] for each in caught] == ["  hopper: first", "  hopper: first; second"]
    assert {each.filename for each in caught} == {__file__}


def test_strict_mode_makes_a_fallback_an_error(never_warned, monkeypatch):
    monkeypatch.setenv("ATTNMUX_STRICT", "1")
    with pytest.raises(attnmux.NoBackendError, match=r"(?s)ATTNMUX_STRICT.*hopper: why"):
        select.report_fallback({"hopper": ["why"]})
    with served_by("math"):
        sdpa(*qkv(CPU), softcap=5.0)


@pytest.mark.gpu
def test_gpu_call_reports_its_fallback(never_warned, monkeypatch):
    tensors = qkv(torch.device("cuda"), dtype=torch.float64)
    with pytest.warns(UserWarning, match="got float64"), served_by("math"):
        sdpa(*tensors)
    monkeypatch.setenv("ATTNMUX_STRICT", "1")
    with pytest.raises(attnmux.NoBackendError, match="ATTNMUX_STRICT"):
        sdpa(*tensors)
    with served_by("math"):
        sdpa(*tensors, backend="math")


def test_threads_keep_their_own_preferences_and_streams(device):
    fused = fused_backend(device)
    inside_blocks = threading.Barrier(4, timeout=60)

    def work(seed, backend):
        stream = torch.cuda.Stream() if device.type == "cuda" else None
        with sdpa_kernel(backend), torch.cuda.stream(stream) if stream else torch.enable_grad():
            inside_blocks.wait()
            for _ in range(5):
                tensors = qkv(device, keys=40 + seed, seed=seed, grad=True)
                assert attnmux.explain(*tensors).backend == backend
                results = with_gradients(sdpa, tensors)
            return [each.cpu() for each in results]

    with attnmux.record() as calls, ThreadPoolExecutor(4) as pool:
        everyones = list(pool.map(work, range(4), [fused, "math", fused, fused]))
    assert calls == ({"math": 20} if fused == "math" else {fused: 15, "math": 5})
    for seed, results in enumerate(everyones):
        expected = with_gradients(sdpa, qkv(device, keys=40 + seed, seed=seed, grad=True))
        assert_same(results, [each.cpu() for each in expected])


@pytest.mark.parametrize("window", [None, (4, 2), (None, 5)], ids=str)
@pytest.mark.parametrize("causal_align", ["top_left", "bottom_right"])
def test_a_plan_is_shared_only_by_lengths_that_it_fits(window, causal_align):
    query, key, value = qkv(CPU, queries=3, keys=14)
    arguments = {"window": window, "causal_align": causal_align, "is_causal": window is None}
    for length in [*range(14, -1, -1), *range(15)]:
        tensors = query, key[:, :, :length], value[:, :, :length]
        with served_by(attnmux.explain(*tensors, **arguments).backend):
            assert_same([sdpa(*tensors, **arguments)], attnmux.attention_forward(*tensors, **arguments)[:1])
    with pytest.raises(ValueError, match="value must have key's length"):
        sdpa(query, key, value[:, :, 1:], **arguments)


def test_a_block_may_end_on_another_thread():
    def stream():
        with sdpa_kernel("math"):
            yield attnmux.explain(*qkv(CPU)).backend

    steps = stream()
    assert next(steps) == "math"
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(list, steps).result() == []
    assert attnmux.explain(*qkv(CPU)).backend == "torch"


def test_available_checks_its_device():
    assert attnmux.backends.available(f"cuda:{torch.cuda.device_count()}") == []
    with pytest.raises(ValueError, match=r"device must name a device, .* got 'gpu'"):
        attnmux.backends.available("gpu")
    with pytest.raises(TypeError, match=r"device must be .* got float"):
        attnmux.backends.available(0.5)


def test_a_backend_may_refuse_only_the_gradient_of_a_mask(pretend):
    pretend("sm_90", backend := StandIn("hopper", refuses=lambda problem: Feature.MASK_GRADIENT in problem.features))
    tensors, bias = qkv(CPU, grad=True), torch.zeros(24, 40)
    with served_by("hopper"):
        sdpa(*tensors, bias)
    with served_by("math"):
        sdpa(*tensors, bias.requires_grad_())
    with served_by("hopper"), torch.no_grad():
        sdpa(*tensors, bias)
    torch.compile(sdpa, fullgraph=True, backend="aot_eager")(*tensors, bias).sum().backward()
    assert backend.runs["backward"] == 0 and bias.grad.any()
