"""The Python side of native backends, on a stand-in library whose ops run on the CPU."""

import json

import pytest
import torch

import attnmux
from attnmux.backends import _device, _registry
from attnmux.backends._native.ck import Ck
from attnmux.backends._native.cuda import Cuda
from attnmux.backends._native.hopper import Hopper
from attnmux.problem import Feature, Problem
from tools.targets import GPUS

CPU = torch.device("cpu")
PROBLEM = Problem(CPU, torch.bfloat16, 64, 64)
BAND = "float scale, int band"


class StandIn(Hopper):
    name = "stand_in"


def install(directory, architectures=("sm_90a",), library=b"not a library"):
    entry = {"library": "lib.so", "architectures": architectures, "dtypes": ["bfloat16"], "max_head_dim": 128}
    entry["feature_sets"] = ["plain"]
    (directory / "build_info.json").write_text(json.dumps({"backends": {"stand_in": entry}}))
    if library is not None:
        (directory / "lib.so").write_bytes(library)
    return StandIn(directory)


@pytest.fixture
def on_hopper(monkeypatch):
    monkeypatch.setattr(_device, "architecture", lambda device: "sm_90")


def test_not_built_and_wrong_device_are_both_reported(tmp_path):
    assert StandIn(tmp_path).unavailable(CPU) == [
        "needs an NVIDIA Hopper GPU (sm_90), got cpu",
        "was not built; reinstall attnmux with TORCH_CUDA_ARCH_LIST=9.0",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "lib.so does not load: "), ({"library": None}, "lib.so is missing"), ({"architectures": ["sm_80"]}, "sm_80")],
)
def test_a_library_that_cannot_serve_is_a_refusal_with_its_cause(tmp_path, on_hopper, options, cause):
    (reason,) = install(tmp_path, **options).refusals(PROBLEM)
    assert cause in reason


@pytest.mark.parametrize("text", ["{", "[]"])
def test_damaged_build_info_is_a_refusal(tmp_path, on_hopper, text):
    (tmp_path / "build_info.json").write_text(text)
    (reason,) = StandIn(tmp_path).refusals(PROBLEM)
    assert reason.startswith("cannot read")


@pytest.mark.parametrize(
    ("kind", "built", "arch", "hip", "cause"),
    [
        (Cuda, "sm_80", "sm_89", None, "is missing"),  # accepted, so the library is looked for
        (Cuda, "sm_100", "sm_103", None, "is missing"),
        (Cuda, "sm_86", "sm_80", None, "was built for sm_86, not sm_80"),
        (Cuda, "sm_100", "sm_120", None, "was built for sm_100, not sm_120"),
        (Cuda, "sm_80", "sm_75", None, "needs an NVIDIA GPU"),
        (Cuda, "sm_80", "gfx942", "7.1.0", "needs an NVIDIA GPU"),
        (Ck, "gfx942", "gfx942", "7.0.51831", "is missing"),
        (Ck, "gfx942", "gfx942", "6.4.43484", "was built with HIP 7.1, and torch uses HIP 6.4"),
        (Ck, "gfx942", "gfx950", "7.1.0", "was built for gfx942, not gfx950"),
        (Ck, "gfx942", "gfx1030", "7.1.0", "needs an AMD GPU"),
    ],
)
def test_portable_libraries_serve_the_gpus_that_their_code_runs_on(
    tmp_path, monkeypatch, kind, built, arch, hip, cause
):
    info = {"backends": {kind.name: {"library": "lib.so", "architectures": [built]}}, "hip": "7.1"}
    info["gpus"] = list(GPUS)
    (tmp_path / "build_info.json").write_text(json.dumps(info))
    monkeypatch.setattr(_device, "architecture", lambda device: arch)
    monkeypatch.setattr(torch.version, "hip", hip)
    (reason,) = kind(tmp_path).refusals(PROBLEM)
    assert cause in reason


@pytest.mark.parametrize(("arch", "cause"), [("sm_101", "was not built"), ("sm_75", "needs an NVIDIA GPU")])
def test_a_library_that_was_not_built_refuses_a_gpu_that_the_build_did_not_know(tmp_path, monkeypatch, arch, cause):
    (tmp_path / "build_info.json").write_text(json.dumps({"backends": {}, "gpus": list(GPUS)}))
    monkeypatch.setattr(_device, "architecture", lambda device: arch)
    (reason,) = Cuda(tmp_path).refusals(PROBLEM)
    assert reason.startswith(cause)


@pytest.fixture
def launches(tmp_path, on_hopper, monkeypatch):
    """Makes the stand-in a backend, and lists the arguments that its ops receive."""
    seen, library = [], torch.library.Library("_attnmux_stand_in", "FRAGMENT")

    def load(path):
        inputs = "Tensor query, Tensor key, Tensor value"
        forward = f"{inputs}, Tensor(a!) out, Tensor(b!)? stats, {BAND}"
        backward = (
            f"Tensor grad_out, {inputs}, Tensor out, Tensor stats, Tensor? grad_lse, Tensor(a!) grad_query, "
            f"Tensor(b!) grad_key, Tensor(c!) grad_value, {BAND}, bool deterministic"
        )
        features = (
            "Tensor? mask, Tensor? tile_bits, Tensor? distances, Tensor? slopes, Tensor? sinks, Tensor? rng_state, "
            "Tensor? query_offsets, Tensor? key_offsets, Tensor? mailbox, bool skips_outside, bool finds_max_logit, "
            "float dropout_p, float softcap"
        )
        schemas = {
            "forward": forward,
            "forward_packed": f"{forward}, Tensor query_offsets, Tensor key_offsets, Tensor mailbox",
            "backward": backward,
            "forward_with_features": f"{forward}, {features}",
            "backward_with_features": f"{backward}, {features}, Tensor(d!)? deltas, Tensor(e!)? grad_mask",
        }
        for op, schema in schemas.items():
            library.define(f"{op}({schema}, Tensor(z!)? workspace) -> int")
            library.impl(op, lambda *args: seen.append(args[:-1]) or 0, "CPU")

    monkeypatch.setattr(torch.ops, "load_library", load)
    monkeypatch.setattr(_registry, "BACKENDS", {"stand_in": install(tmp_path)})
    yield seen
    attnmux.backends.enable("stand_in")  # forgets the plans that point at it
    library._destroy()


def test_limits_come_from_the_build(launches):
    backend = _registry.BACKENDS["stand_in"]
    assert backend.refusals(PROBLEM) == []
    assert backend.refusals(PROBLEM._replace(dtype=torch.float16, value_dim=129, huge=True).needing(Feature.SINKS)) == [
        "needs bfloat16, got float16",
        "needs head dims up to 128, got 129",
        "needs lengths, and batch times heads, below 2^30, and their product below 2^34",
        "does not support sinks",
    ]


def test_inference_passes_no_statistics_and_marks_out_as_written(launches):
    query, out = torch.zeros(2, 1, 2, 5, 64, dtype=torch.bfloat16).unbind()
    attnmux.scaled_dot_product_attention(query, query, query, window=(2**40, 1), out=out, backend="stand_in")
    ((*_, written, stats, scale, band),) = launches
    assert written is out
    assert out._version > 0
    assert (stats, scale, band) == (None, 0.125, 2 << 31)  # open on the left, and one key to the right


def test_training_hands_backward_what_forward_wrote(launches):
    query, key = (torch.zeros(4, length, 64, dtype=torch.bfloat16, requires_grad=True) for length in (5, 9))
    options = {"is_causal": True, "causal_align": "bottom_right", "return_lse": True, "deterministic": True}
    out, lse = attnmux.scaled_dot_product_attention(
        query, key[:2], key[2:], enable_gqa=True, backend="stand_in", **options
    )
    (out.sum() + 3 * lse.sum()).backward()
    forward, backward = launches
    assert [tuple(tensor.shape) for tensor in forward[:5]] == [
        (1, 4, 5, 64), (1, 2, 9, 64), (1, 2, 9, 64), (1, 4, 5, 64), (1, 4, 5, 2),
    ]  # fmt: skip
    assert [tensor.data_ptr() for tensor in backward[1:6]] == [tensor.data_ptr() for tensor in forward[:5]]
    assert torch.equal(backward[6], torch.full((1, 4, 5), 3.0))
    assert [tensor.shape for tensor in backward[7:10]] == [tensor.shape for tensor in forward[:3]]
    assert backward[10:] == (0.125, 1 << 31 | 1 << 62, True)  # open on the left, causal, and from the bottom right
