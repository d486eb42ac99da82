"""The dense call with few queries and a mask. tests/rocm runs the same functions under emulation."""

import math

import pytest
import torch
from caches import Server
from checks import assert_same_bits, check_forward
from inputs import PEAKED, in_layout, make_qkv, normal
from masks import KINDS, LAYOUTS, PATTERNS, Mask
from targets import in_half_dtypes, without_forward

# Up to 8 rows for a KV head take one form of the kernel, and more take the other.
in_both_forms = pytest.mark.parametrize("queries", [1, 5])


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu)])
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@pytest.fixture
def target(server, monkeypatch):
    return without_forward(server, monkeypatch)


def check_masked(target, shape, mask, *, keys=300, kv_heads=2, value_dim=None, dtype=torch.bfloat16, **keywords):
    __tracebackhide__ = True
    qkv = make_qkv(target, shape, keys=keys, kv_heads=kv_heads, value_dim=value_dim, dtype=dtype, score_std=PEAKED)
    attn_mask = mask.tensor((*shape[:3], keys), dtype, target.device, seed=1)
    return check_forward(target, *qkv, attn_mask=attn_mask, enable_gqa=True, return_lse=True, **keywords)


@in_both_forms
@in_half_dtypes
@pytest.mark.parametrize(("kind", "fp32"), [(kind, False) for kind in KINDS] + [("bias", True), ("bias+min", True)])
def test_each_kind_of_mask(target, kind, fp32, dtype, queries):
    check_masked(target, (2, 4, queries, 64), Mask("random", kind, fp32=fp32), dtype=dtype)


@in_both_forms
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pattern(target, pattern, queries):
    check_masked(target, (2, 8, queries, 128), Mask(pattern, axes="bqk"), keys=389)


@pytest.mark.parametrize("queries", [2, 5])
@pytest.mark.parametrize("axes", ["", "k", "q", "h", "bk", "hk", "qk", "bhq"])
def test_masks_that_broadcast(target, axes, queries):
    check_masked(target, (2, 6, queries, 64), Mask("random", "bias", axes, rank=2))


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", ["bool", "bias"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_in_any_layout(target, layout, kind):
    check_masked(target, (2, 4, 3, 64), Mask("random", kind, layout=layout), keys=261)


@in_both_forms
@pytest.mark.parametrize(("head_dim", "value_dim"), [(20, 20), (100, 100), (192, 128), (256, 256)])
def test_masks_at_other_head_dims(target, head_dim, value_dim, queries):
    check_masked(target, (1, 4, queries, head_dim), Mask("random", "bias"), value_dim=value_dim, dtype=torch.float16)


@pytest.mark.parametrize(("queries", "group"), [(1, 16), (3, 7), (16, 1), (16, 9)])
def test_masks_on_rows_that_fill_several_warps_and_tiles(target, queries, group):
    check_masked(target, (1, group, queries, 64), Mask("random", "bias"), keys=520, kv_heads=1)


@pytest.mark.parametrize("queries", [2, 7])
@pytest.mark.parametrize("changes", ["window", "causal", "sinks", "all"])
def test_masks_beside_other_score_changes(target, changes, queries):
    per_head = torch.tensor([0.5, 0.01, 0.0, 0.125], device=target.device)
    keywords = {
        "window": {"window": (150, 1), "causal_align": "bottom_right"},
        "causal": {"is_causal": True},
        "sinks": {"sinks": per_head * 40},
        "all": {"softcap": 9.0, "alibi_slopes": per_head, "sinks": per_head, "scale": -0.2},
    }[changes]
    check_masked(target, (2, 4, queries, 64), Mask("random", "bias"), **keywords)


@in_both_forms
def test_a_mask_over_more_steps_than_a_warp_has_lanes(target, queries):
    # An emulated GPU cuts the keys into few pieces, and a real one, with a KV head for every block, into none.
    heads = 1 if target.device == "cpu" else 3 * torch.cuda.get_device_properties(target.device).multi_processor_count
    keys = 110_000 if target.device == "cpu" else 9000
    check_masked(target, (1, 2 * heads, queries, 8), Mask("random", axes="k"), keys=keys, kv_heads=heads)


@in_both_forms
@pytest.mark.parametrize("kind", ["bool", "-inf"])
@pytest.mark.parametrize("pattern", ["left padding", "right padding", "random"])
def test_keys_that_no_row_sees_never_matter(target, pattern, kind, queries):
    query, key, value = make_qkv(target, (2, 4, queries, 64), keys=333, kv_heads=2)
    mask = Mask(pattern, kind, "bk")
    is_hidden = ~mask.kept((2, 4, queries, 333), seed=1).mT.to(target.device)
    keywords = {"attn_mask": mask.tensor((2, 4, queries, 333), query.dtype, target.device, 1), "enable_gqa": True}
    clean = check_forward(target, query, key, value, **keywords)
    littered = (each.masked_fill(is_hidden, math.nan) for each in (key, value))
    assert_same_bits(clean, {"out": target.attend(query, *littered, **keywords)})


@in_both_forms
@pytest.mark.parametrize("kind", ["bool", "-inf", "min"])
def test_keys_that_only_other_rows_see_change_no_bit(target, kind, queries):
    query, key, value = make_qkv(target, (1, 4, queries, 64), keys=333, kv_heads=1, score_std=8)
    mask = Mask("random", kind)
    is_hidden = ~mask.kept((1, 4, queries, 333), seed=1)[0, 0, 0, :, None].to(target.device)
    keywords = {"attn_mask": mask.tensor((1, 4, queries, 333), query.dtype, target.device, 1), "enable_gqa": True}
    other = normal(333, 64, device=target.device, std=200)
    before = target.attend(query, key, value, **keywords)
    after = target.attend(query, other.where(is_hidden, key), other.where(is_hidden, value), **keywords)
    assert torch.equal(before[0, 0, 0], after[0, 0, 0]) and not torch.equal(before[0, 1], after[0, 1])


@in_both_forms
@pytest.mark.parametrize("fp32", [False, True])
def test_rows_that_a_float_mask_hides_whole(target, fp32, queries):
    query, key, value = make_qkv(target, (1, 4, queries, 64), keys=700, kv_heads=1)
    dtype = torch.float32 if fp32 else query.dtype
    biases = torch.tensor([-math.inf, torch.finfo(dtype).min, 0.0, math.nan], dtype=dtype, device=target.device)
    out, lse = target.attend(query, key, value, attn_mask=biases.view(4, 1, 1), enable_gqa=True, return_lse=True)
    assert not out[0, 0].any() and lse[0, 0].eq(-math.inf).all()
    torch.testing.assert_close(out[0, 1], value[0, 0].float().mean(0).to(out.dtype).expand(queries, 64))
    assert out[0, 2].isfinite().all() and out[0, 3].isnan().all()


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["sequence_major", "padded", "transposed", "offset_1"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_tensors_in_any_layout(target, layout, is_masked):
    query, key, value = (in_layout(each, layout) for each in make_qkv(target, (2, 4, 2, 44), keys=270, kv_heads=2))
    mask = Mask("left padding", axes="bqk").tensor((2, 4, 2, 270), query.dtype, target.device, 1) if is_masked else None
    out = in_layout(torch.empty_like(query), layout)
    assert check_forward(target, query, key, value, attn_mask=mask, enable_gqa=True, out=out)["out"] is out
