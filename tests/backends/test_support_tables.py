"""The tables of docs/backends.md, held to what the backends report on a complete build; and the guards on size."""

import re
from pathlib import Path

import pytest
import torch

import attnmux
from attnmux.backends import _registry
from attnmux.backends._native.aotriton import Aotriton
from attnmux.backends._native.library import NativeBackend
from attnmux.backends._torch import gpu
from attnmux.problem import BAND, SCORE_CHANGES, Feature, Problem
from tools.instances.libraries import LIBRARIES, Target
from tools.targets import GPUS

PAGE = (Path(__file__).parents[2] / "docs/backends.md").read_text(encoding="utf-8")


def needing(*features):
    return {"features": frozenset(features)}


FEATURES = {
    "bf16, fp16": [{"dtype": torch.bfloat16}, {"dtype": torch.float16}],
    "fp32": [{"dtype": torch.float32}],
    "fp64": [{"dtype": torch.float64}],
    "Head dim not a multiple of 8": [{"head_dim": 20, "value_dim": 20}],
    "`D != Dv`": [{"value_dim": 32}],
    "Backward": [needing(Feature.GRADIENTS)],
    "Causal, top-left": [needing(Feature.CAUSAL)],
    "Causal, bottom-right": [needing(Feature.CAUSAL, Feature.BOTTOM_RIGHT)],
    "Causal with a scale of 0 or less": [needing(Feature.CAUSAL) | {"positive_scale": False}],
    "Window": [needing(Feature.WINDOW)],
    "One query, or one key": [{"single": True}],
    "Large calls": [{"large": True}],
    "Bool mask": [needing(Feature.BOOL_MASK)],
    "`TileMask`": [needing(Feature.TILE_MASK)],
    "Float mask, and its gradient": [needing(Feature.FLOAT_MASK, Feature.MASK_GRADIENT, Feature.GRADIENTS)],
    "Dropout, softcap, ALiBi, sinks": [needing(each) for each in (Feature.DROPOUT, *SCORE_CHANGES)],
    "`return_max_logit`": [needing(Feature.MAX_LOGIT)],
    "Packed sequences": [needing(Feature.PACKED)],
    "[Forward-mode AD](api.md#forward-mode-ad-and-torchfunc) of plain calls": [needing(Feature.JVP, *BAND)],
    "Other forward-mode AD, second derivatives": [needing(Feature.TRANSFORMS)],
}


def table(first_heading):
    block = re.search(rf"^\| {first_heading} \|.*?\n\n", PAGE, re.DOTALL | re.MULTILINE)[0]
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.strip().splitlines())
    return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


ORDERS = {
    architecture: re.findall(r"`(\w+)`", row["Backends, in order"])
    for architectures, row in table("Device").items()
    for architecture in architectures.lower().split(", ")
}


@pytest.fixture
def machine(pretend, monkeypatch):
    """Stands for a machine with one kind of device and everything built for it. Returns that device."""

    def install(architecture):
        platform = "hip" if architecture.startswith("gfx") else "cuda"
        built = {
            library.name: Target(library, tuple(library.architectures.values())).info()
            for library in LIBRARIES
            if library.platform == platform
        }
        natives = [type(each)() for each in _registry.BACKENDS.values() if isinstance(each, NativeBackend)]
        for backend in natives:
            backend._build_info, backend._load_failure = {"backends": built}, None
        pretend(architecture, *natives)
        return torch.device("cpu" if architecture == "cpu" else "cuda:0")

    monkeypatch.setenv("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    monkeypatch.setattr(Aotriton, "_add_image_set", lambda *_: None)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    return install


def test_every_architecture_that_can_be_built_for_is_listed():
    assert {*GPUS, "cpu"} == set(ORDERS)


@pytest.mark.parametrize("architecture", ORDERS)
def test_order_and_features_on_each_device(machine, architecture):
    device, features = machine(architecture), table("Feature")
    assert [name for name, reasons in attnmux.backends._unavailable(device).items() if not reasons] == ORDERS[
        architecture
    ]
    assert set(features) == {*FEATURES, "Largest head dim"}
    for name in ORDERS[architecture]:

        def accepts(name=name, **changes):
            return not _registry.BACKENDS[name].refusals(Problem(device, torch.bfloat16, 64, 64)._replace(**changes))

        vendor = {"cpu": "CPU", "sm_": "NVIDIA", "gfx": "AMD"}[architecture[:3]]
        column = f"`torch`, {vendor}" if name == "torch" else f"`{name}`"
        if name == "torch" and architecture == "gfx90a":  # the page's further limits
            assert not accepts(dtype=torch.float16)
            features["bf16, fp16"][column] = None
        if name == "torch" and architecture.startswith("gfx11"):
            features["Largest head dim"][column] = "256"
        if name == "cudnn" and architecture != "sm_90":
            features["Largest head dim"][column] = "128"
            assert accepts(head_dim=192, value_dim=128) == (architecture in ("sm_100", "sm_103"))
        for feature, cases in FEATURES.items():
            answers, listed = {"yes" if accepts(**case) else "no" for case in cases}, features[feature][column]
            assert answers == ({listed} if listed else {"yes", "no"}), (name, feature)
        largest = max(dim for dim in range(8, 2049, 8) if accepts(head_dim=dim, value_dim=dim))
        assert features["Largest head dim"][column] == ("any" if largest == 2048 else str(largest)), name


@pytest.mark.parametrize(
    ("version", "reason"), [(91002, "needs cuDNN 9.15.1 or later, got 9.10.2"), (None, "torch was built without cuDNN")]
)
def test_cudnn_is_guarded_by_its_version(machine, monkeypatch, version, reason):
    device = machine("sm_100")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    assert _registry.BACKENDS["cudnn"].refusals(Problem(device, torch.bfloat16, 64, 64)) == [reason]


@pytest.mark.parametrize(
    ("shape", "mask_shape", "is_causal", "cause"),
    [
        ((1, 1, 2**15, 64), None, False, None),
        ((1, 1, 2**15 + 1, 64), None, False, "needs lengths up to 32768"),
        ((2**16, 1, 4, 64), None, False, "batch and heads below 65536"),
        ((1, 2**16, 4, 64), None, False, "batch and heads below 65536"),
        ((16, 64, 2**14, 128), None, False, "tensors below 2^31 elements"),
        ((8, 1, 2**14, 64), (8, 1, 1, 2**14), False, None),
        ((8, 1, 2**14, 64), (8, 1, 1, 2**14), True, "needs attn_mask"),
    ],
)
def test_torch_refuses_gpu_calls_beyond_its_kernels_reach(machine, shape, mask_shape, is_causal, cause):
    machine("sm_90")
    query = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    mask = mask_shape and torch.empty(mask_shape, dtype=torch.bool, device="meta")
    reasons = attnmux.explain(query, query, query, mask, is_causal=is_causal).refusals.get("torch", [])
    assert [cause in reason for reason in reasons] == ([] if cause is None else [True])


def test_a_growing_key_length_meets_the_guard(machine, monkeypatch):
    machine("sm_90")
    monkeypatch.setattr(type(gpu.KERNELS), "forward", _registry.BACKENDS["math"].forward)
    key = torch.empty(1, 1, 2**15 + 2, 8, device="meta")
    for length, expected in [
        (100, "torch"),
        (2**15, "torch"),
        (2**15 + 1, "math"),
        (2**15 + 2, "math"),
        (101, "torch"),
    ]:
        with attnmux.record() as calls:
            attnmux.scaled_dot_product_attention(key[:, :, :1], *[key[:, :, :length]] * 2, backend=["torch", "math"])
        assert calls == {expected: 1}
