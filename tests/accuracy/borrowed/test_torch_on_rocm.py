"""The `torch` backend on AMD GPUs: on a CPU model of torch's op there, and on a real one."""

import math

import pytest
import simulated_kernels
import torch
from checks import check, check_forward
from inputs import PEAKED, make_qkv, normal
from stand_ins import StandIn
from targets import Target, any_call

import attnmux
from attnmux.backends import _order
from attnmux.backends._interface import Call
from attnmux.backends._torch import efficient, rocm
from attnmux.problem import Extras

SIMULATED = Target("cpu", "torch", any_call)
pytestmark = pytest.mark.filterwarnings("error:.*self-test")


@pytest.fixture
def amd(pretend, monkeypatch):
    def install(architecture="gfx942", own=True):
        simulated_kernels.install_amd(pretend, monkeypatch, architecture, *[StandIn("ck")] * own)

    monkeypatch.delenv("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", raising=False)
    return install


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["simulated", "cuda"])
def target(request):
    if request.param == "cpu":
        request.getfixturevalue("amd")()
    elif not torch.version.hip or "torch" not in attnmux.backends.available("cuda"):
        pytest.skip("needs an AMD GPU that torch has kernels for")
    return Target(request.param, "torch", any_call)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"return_lse": True}, {"is_causal": True, "deterministic": True}], ids=str
)
def test_both_passes(target, dtype, options):
    keys = 75 if options.get("is_causal") else 90
    qkv = make_qkv(target, (2, 4, 75, 20), keys=keys, kv_heads=2, dtype=dtype, score_std=PEAKED)
    check(target, *qkv, enable_gqa=True, **options)


@pytest.mark.parametrize("hidden", [False, -math.inf, -1e4, torch.finfo(torch.bfloat16).min], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_masks_with_rows_that_see_only_padding(target, hidden, is_causal):
    query, key, value = make_qkv(target, (2, 2, 75, 32))
    mask = normal(2, 1, 75, 75, device=target.device, seed=7) > -0.5
    mask[0, :, :9] = False
    if hidden:
        mask = query.new_zeros(mask.shape).masked_fill_(~mask, hidden)
    check_forward(target, query, key, value, attn_mask=mask, is_causal=is_causal, return_lse=True)


def test_a_row_with_no_key_has_the_statistics_of_every_backend(amd):
    amd()
    tensors, mask = make_qkv(SIMULATED, (1, 1, 8, 16)), torch.arange(8)[:, None].expand(8, 8) > 0
    _, stats = rocm.KERNELS.forward(Call(0.25, 16), *tensors, Extras(mask[None, None]), None, True)
    assert stats[0, 0, 0].tolist() == [0, -math.inf]


def test_huge_scores(target):
    query, key, value = make_qkv(target, (1, 2, 64, 64))
    query.zero_()[..., 0], key[..., 0] = 2.0**12, 2.0**12
    check(target, query, key, value)


@pytest.mark.parametrize(
    ("architecture", "shapes", "options", "reason"),
    [
        ("gfx1030", {}, {}, "torch has no attention kernels for gfx1030"),
        ("gfx1151", {}, {}, "needs TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1 on gfx1151"),
        ("gfx90a", {"dtype": torch.float16}, {}, "flushes float16's subnormal numbers on gfx90a"),
        ("gfx942", {"value_dim": 8}, {}, "needs one head dim for query and value, up to 512, got 264 and 8"),
        ("gfx1100", {}, {}, "needs one head dim for query and value, up to 256, got 264 and 264"),
        ("gfx942", {"keys": 9}, {"is_causal": True}, "needs equal lengths for causal attention on ROCm"),
        ("gfx942", {}, {"scale": 0.0}, "needs a positive scale on ROCm"),
        ("gfx942", {}, {"window": (2, 2)}, "does not support windows"),
    ],
)
def test_refusals(amd, architecture, shapes, options, reason):
    amd(architecture)
    assert reason in attnmux.explain(*make_qkv(SIMULATED, (1, 1, 8, 264), **shapes), **options).refusals["torch"]


def test_gradients_need_the_second_pass_and_are_otherwise_left_to_torch_itself(amd):
    amd("gfx1100", own=False)
    query, key, value = make_qkv(SIMULATED, (1, 1, 8, 16))
    with attnmux.activate(), attnmux.record() as calls:
        for leaf in (query, query.clone().requires_grad_()):
            torch.nn.functional.scaled_dot_product_attention(leaf, key, value)
    assert calls == {"torch": 1}
    amd()
    refusals = attnmux.explain(leaf, key, value, torch.ones(8, 8, dtype=torch.bool)).refusals
    assert refusals["torch"] == ["gives no gradients under a mask on ROCm"]


def test_a_change_of_torchs_library_reaches_a_named_call_and_is_tested_anew(amd, monkeypatch):
    amd()
    single, half = (make_qkv(SIMULATED, (1, 1, 8, 16), dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    SIMULATED.attend(*single), SIMULATED.attend(*half)
    monkeypatch.setattr(_order, "_torch_preference", lambda: _order.Library.Ck)
    with pytest.raises(attnmux.NoBackendError, match="needs 16 bits and no mask while torch prefers CK"):
        SIMULATED.attend(*single)
    monkeypatch.setattr(efficient, "efficient_forward", unwritten)
    with pytest.warns(UserWarning, match="failed its self-test"), pytest.raises(attnmux.NoBackendError):
        SIMULATED.attend(*half)


def unwritten(query, *rest, scale):
    return torch.zeros_like(query), torch.zeros(query.transpose(1, 2).shape[:3])


def test_a_kernel_that_is_missing_for_one_head_dim_is_found(amd, monkeypatch):
    amd(own=False)
    SIMULATED.attend(*make_qkv(SIMULATED, (1, 1, 8, 16)))
    monkeypatch.setattr(efficient, "efficient_forward", unwritten)
    tensors = make_qkv(SIMULATED, (1, 1, 8, 48))
    with pytest.warns(UserWarning, match="torch backend is turned off.*head dim 48"), attnmux.record() as calls:
        attnmux.scaled_dot_product_attention(*tensors)
    assert calls == {"math": 1}
