"""Flipping the preference between `ck` and `aotriton`, from the public call down to each family's machine code."""

import itertools

import pytest
import torch
from caches import Paged, normal
from checks import check
from inputs import PEAKED, make_qkv
from targets import Target, fused_call

import attnmux
from attnmux.backends import _device, preferred_rocm_fa_library
from tests import emulator

KERNELS = {
    "ck": ["forward_kernel", "backward_prepare_kernel", "backward_kernel", "backward_finish_kernel"],
    "aotriton": ["forward", "query_gradient", "key_value_gradients"],
}


@pytest.fixture
def no_self_test():
    """Here the self-test runs, as it does for a user."""


@pytest.fixture
def gpu(pretend, architecture, ck_backend, aotriton_backend):
    pretend(architecture, ck_backend, aotriton_backend)
    with emulator.Device(f"{architecture}:sramecc+:xnack-", compute_units=1) as device:
        yield device


def take_launches(device):
    """The kernels launched since the last look. Only those of `ck` have C++ names."""
    names = [launch.name for launch in device.launches]
    device.launches.clear()
    return [
        next((kind for kind in KERNELS["ck"] if name.startswith("_ZN7attnmux") and kind in name), name)
        for name in names
    ]


@pytest.mark.filterwarnings("error:.*self-test")
def test_each_preference_launches_its_own_kernels_and_meets_the_rule(gpu):
    assert attnmux.backends.is_ck_sdpa_available()
    tested = set()
    for preference, family in [("ck", "ck"), ("aotriton", "aotriton"), ("ck", "ck"), ("default", "aotriton")]:
        preferred_rocm_fa_library(preference)
        target = Target("cpu", family, fused_call, is_default=True)
        qkv = make_qkv(target, (1, 2, 70, 64), keys=77, kv_heads=1, score_std=PEAKED)
        check(target, *qkv, is_causal=True, enable_gqa=True)
        # A family's first use is preceded by its self-test.
        launches = take_launches(gpu)
        names = [name for name, _ in itertools.groupby(launches) if "decode" not in name]  # RDNA3 sums dK and dV apart
        assert names == KERNELS[family] * (1 if family in tested else 2)
        assert any("decode_kernel" in name for name in launches) == (family == "ck" and family not in tested)
        tested.add(family)


@pytest.mark.parametrize("architecture", ["gfx942"])
def test_decoding_goes_to_ck_unless_aotriton_was_asked_for(gpu):
    qkv = make_qkv(Target("cpu", "ck", fused_call), (1, 2, 1, 64), keys=300)
    assert attnmux.explain(*qkv).backend == "ck"
    preferred_rocm_fa_library("aotriton")
    assert attnmux.explain(*qkv).backend == "aotriton"


@pytest.mark.filterwarnings("error:.*self-test")
@pytest.mark.parametrize("architecture", ["gfx942"])
def test_the_first_decode_with_a_mask_tests_both_forms_of_its_kernel(gpu):
    qkv, mask = make_qkv(Target("cpu", "ck", fused_call), (1, 2, 1, 64), keys=300), torch.arange(300) > 40
    for forms in (2, 1):
        attnmux.scaled_dot_product_attention(*qkv, mask, backend="ck")
        assert len({name for name in take_launches(gpu) if "decode_kernel" in name and "Masked" in name}) == forms


@pytest.mark.filterwarnings("error:.*self-test")
@pytest.mark.parametrize("architecture", ["gfx942"])
@pytest.mark.parametrize(
    ("queries", "head_dim", "kernel"),
    [
        (1, 64, "decode_kernel"),
        (17, 64, "prefill_plan"),
        pytest.param(1, 320, "prefill_plan", marks=pytest.mark.exhaustive),
    ],
)
def test_the_first_packed_call_with_few_queries_tests_its_kernels(gpu, monkeypatch, queries, head_dim, kernel):
    monkeypatch.setattr(_device, "multiprocessors", lambda device: 304)
    query, key = (normal(length, 1, head_dim, dtype=torch.bfloat16, device="cpu") for length in (queries, 2048))
    offsets = torch.tensor([0, queries]), torch.tensor([0, 2048])
    for is_first in (True, False):
        attnmux.varlen_attention(query, key, key, *offsets, queries, 2048, backend="ck")
        launches = sum(kernel in name for name in take_launches(gpu))
        assert launches > 2 if is_first else launches == 1


@pytest.mark.filterwarnings("error:.*self-test")
@pytest.mark.parametrize("architecture", ["gfx942"])
def test_the_first_tile_mask_goes_to_ck_and_tests_both_forms(gpu):
    qkv = make_qkv(Target("cpu", "ck", fused_call), (1, 1, 40, 64))
    mask = attnmux.prepare_mask(torch.ones(40, 40, dtype=torch.bool).tril())
    for forms in (2, 1):
        attnmux.scaled_dot_product_attention(*qkv, mask)
        assert len({name for name in take_launches(gpu) if "classify_tile_mask" in name}) == forms


@pytest.mark.parametrize("architecture", ["gfx942"])
def test_aotriton_serves_what_ck_lacks(gpu):
    preferred_rocm_fa_library("ck")
    target = Target("cpu", "aotriton", lambda *call: True, is_default=True)
    check(target, *make_qkv(target, (1, 1, 40, 32), dtype=torch.float32))
    assert set(take_launches(gpu)) == set(KERNELS["aotriton"])


@pytest.mark.parametrize("architecture", ["gfx942"])
def test_benchmark_times_one_family_against_the_other(gpu):
    attnmux.backends.benchmark = True
    explanation = attnmux.explain(*make_qkv(Target("cpu", "ck", fused_call), (1, 1, 16, 64)), backend=[*KERNELS])
    assert set(explanation.times) == set(KERNELS)
    assert take_launches(gpu).count("forward_kernel") > 2


@pytest.mark.filterwarnings("error:.*self-test")
@pytest.mark.parametrize("architecture", ["gfx942"])
def test_the_first_call_on_a_cache_tests_both_of_its_kernels(gpu):
    query = normal(1, 1, 2, 64, dtype=torch.bfloat16, device="cpu")
    for expected in (1, 0):
        with attnmux.record() as calls:
            attnmux.paged_attention(query, *Paged("cpu", [20], kv_heads=1).arguments)
        assert calls == {"ck": 1} and sum("prefill_plan_kernel" in name for name in take_launches(gpu)) == expected


@pytest.mark.filterwarnings("error:.*self-test")
@pytest.mark.parametrize("architecture", ["gfx942"])
@pytest.mark.parametrize("arguments", [{}, {"softcap": 9.0}], ids=["plain", "features"])
def test_aotriton_tests_its_merge_before_it_first_splits_keys(
    pretend, architecture, aotriton_backend, monkeypatch, arguments
):
    pretend(architecture, aotriton_backend)
    monkeypatch.setattr(_device, "multiprocessors", lambda device: 132)
    with emulator.Device(architecture) as gpu:
        qkv = make_qkv(Target("cpu", "aotriton", fused_call), (1, 1, 20, 64), keys=2048)
        for keys, merges in ((100, 0), (2048, 2), (2048, 1)):
            key, value = (each[:, :, :keys] for each in qkv[1:])
            attnmux.scaled_dot_product_attention(qkv[0], key, value, backend="aotriton", **arguments)
            assert take_launches(gpu).count("merge_splits") == merges
