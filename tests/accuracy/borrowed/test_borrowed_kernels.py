"""The repairs that `cudnn` and `torch` make around the GPU kernels that torch ships."""

import math

import pytest
import torch
from checks import assert_meets_rule, assert_same_bits, check, check_forward, run
from inputs import PEAKED, in_layout, make_grad_out, make_qkv, normal, small_integers
from targets import on_borrowed_targets, on_every_target, on_gpu_targets, on_masked_targets
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnmux
from attnmux._accuracy import FLOORS
from attnmux.backends._torch import efficient

BANDS = {
    "full": {},
    "causal": {"is_causal": True},
    "bottom-right": {"is_causal": True, "causal_align": "bottom_right"},
    "window": {"window": (40, 9)},
}
in_each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
in_each_band = pytest.mark.parametrize("band", BANDS)


@on_masked_targets
@in_each_dtype
@in_each_band
@pytest.mark.parametrize(("queries", "keys"), [(150, 203), (200, 136)])
def test_masks_of_every_shape_and_kind(target, dtype, band, queries, keys):
    qkv = make_qkv(target, (2, 4, queries, 40), keys=keys, kv_heads=2, value_dim=20, dtype=dtype)
    for shape in [(2, 4, queries, keys), (2, 1, 1, keys), (queries, keys)]:
        bias = normal(*shape, dtype=torch.float32, device=target.device, seed=7)
        for mask in (bias > -0.5, bias, bias.to(dtype).masked_fill(bias < -0.5, -math.inf)):
            check(target, *qkv, attn_mask=mask, enable_gqa=True, return_lse=len(shape) == 4, **BANDS[band])


@on_borrowed_targets
@pytest.mark.parametrize("layout", ["transposed", "odd_rows", "offset_1", "same_heads", "same_rows"])
def test_masks_in_any_layout(target, layout):
    qkv, bias = make_qkv(target, (2, 2, 72, 64), keys=80), normal(2, 2, 72, 80, device=target.device, seed=7)
    check(target, *qkv, attn_mask=in_layout(bias, layout))
    check(target, *qkv, attn_mask=in_layout(bias > 0, layout, fill=True))
    check_forward(target, *qkv, attn_mask=bias[..., :1] > 0)


@on_borrowed_targets
@in_each_dtype
@pytest.mark.parametrize("hidden", [-300.0, -1e4, -1e9, "min"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_left_padding_written_as_a_finite_bias(target, dtype, hidden, is_causal):
    # The first rows see padding alone, so their whole softmax lies under the bias.
    lowest = torch.finfo(dtype).min
    bias = torch.zeros(2, 1, 1, 150, dtype=dtype, device=target.device)
    bias[0, ..., :70] = bias[1] = lowest if hidden == "min" else max(hidden, lowest)
    check(target, *make_qkv(target, (2, 2, 150, 64), dtype=dtype), attn_mask=bias, is_causal=is_causal, return_lse=True)


@on_masked_targets
@pytest.mark.parametrize("score_std", [1, PEAKED])
@pytest.mark.parametrize(("tokens", "head_dim"), [(1000, 32), (4096, 64), (700, 128), (300, 256)])
def test_fp32_at_larger_sizes(target, score_std, tokens, head_dim):
    check(target, *make_qkv(target, (1, 2, tokens, head_dim), dtype=torch.float32, score_std=score_std))


@on_borrowed_targets
def test_deterministic_masked_calls_repeat_bitwise(target):
    query, key, value = make_qkv(target, (1, 4, 1500, 64), kv_heads=2)
    bias = normal(1, 1, 1500, 1500, device=target.device, seed=7)
    arguments = {"query": query, "key": key, "value": value, "attn_mask": bias, "enable_gqa": True}
    first = check(target, **arguments, deterministic=True)
    assert_same_bits(first, run(target, make_grad_out(query, value), **arguments, deterministic=True))


@on_every_target
@pytest.mark.parametrize(("queries", "keys"), [(1, 128), (2, 128), (70, 256), (192, 192), (203, 203), (200, 64)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_very_negative_logits_beside_the_padding_of_a_tile(target, queries, keys, is_causal):
    query, key, value = make_qkv(target, (2, 2, queries, 64), keys=keys)
    query[..., 0], key[..., 0] = 1, -960
    check(target, query, key, value, is_causal=is_causal, return_lse=queries == 1)


@on_every_target
def test_nan_in_a_query_reaches_its_lse(target):
    query, key, value = make_qkv(target, (1, 1, 70, 64))
    query[0, 0, 33, 5] = math.nan
    assert target.attend(query, key, value, return_lse=True)[1].isnan().nonzero().tolist() == [[0, 0, 33]]


@on_gpu_targets
def test_torchs_own_call_of_the_same_shape_leaves_no_trace(target):
    query, key, value = make_qkv(target, (3, 2, 128, 64))
    leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
        out = torch.nn.functional.scaled_dot_product_attention(*leaves)
    out.backward(in_layout(make_grad_out(query, value), "sequence_major"))
    for layout in ("contiguous", "sequence_major", "transposed", "same_rows", "offset_1"):
        check(target, query, key, value, grad_out=in_layout(make_grad_out(query, value), layout))


@on_borrowed_targets
@pytest.mark.parametrize("hidden", [-1e4, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("math_runs", ["forward", "backward"])
def test_statistics_under_a_huge_bias_suit_another_backend(target, hidden, math_runs):
    query, key, value = make_qkv(target, (1, 2, 70, 64))
    grad_out, bias = make_grad_out(query, value), query.new_zeros(70, 70)
    bias[:9], bias[9:12] = hidden, -math.inf
    first, second = ("math", target.backend) if math_runs == "forward" else (target.backend, "math")
    out, _, state = attnmux.attention_forward(query, key, value, bias, backend=first)
    grads = attnmux.attention_backward(grad_out, query, key, value, out, state, bias, backend=second)
    results = dict(zip(("grad_query", "grad_key", "grad_value"), grads, strict=True))
    assert_meets_rule(results, query=query, key=key, value=value, attn_mask=bias, grad_out=grad_out)


with_and_without_own_kernels = pytest.mark.parametrize("own", [True, False], ids=["second_pass", "alone"])
on_borrowed_kernels = pytest.mark.parametrize(
    ("backend", "dtype"),
    [(name, dtype) for name in ("cudnn", "torch") for dtype in (torch.bfloat16, torch.float16)]
    + [("torch", torch.float32)],
    ids=str,
)


@with_and_without_own_kernels
@pytest.mark.parametrize("layout", ["contiguous", "sequence_major"])
@pytest.mark.parametrize("queries", [1, 5])
def test_few_grouped_queries_do_not_repeat_the_keys(borrowed, monkeypatch, own, layout, queries):
    def counting(query, key, *rest, **options):
        heads.append(key.shape[2])
        return kernel(query, key, *rest, **options)

    target, kernel, heads = borrowed("torch", own), efficient.efficient_forward, []
    monkeypatch.setattr(efficient, "efficient_forward", counting)
    qkv = make_qkv(target, (2, 6, queries, 40), keys=90, kv_heads=2, value_dim=20, dtype=torch.float32)
    qkv, bias = [in_layout(each, layout) for each in qkv], normal(2, 6, 1, 90, device=target.device, seed=7).float()
    for mask, expected in [(None, 2), (bias[:, :1] > 0, 2), (bias[:1, :1] - 1e4, 2), (bias, 6)]:
        heads.clear()
        check(target, *qkv, attn_mask=mask, enable_gqa=True, return_lse=True)
        assert set(heads) == {expected}


def with_equal_scores(query, key, score, rows=slice(None)):
    """Gives each of these rows one score for all its keys, near `score`, which makes the rule its tightest."""
    product = score * math.sqrt(query.shape[3])
    # A large key would leave only fp32's noise in dQ, which the rule cannot judge.
    entry = 1.0 if key.dtype == torch.float32 else math.sqrt(abs(product))
    query[..., 0], key[..., 0] = 0, entry
    query[:, :, rows] = 0
    query[:, :, rows, 0] = product / entry * torch.linspace(0.7, 1, query[:, :, rows].shape[2], device=query.device)


@with_and_without_own_kernels
@on_borrowed_kernels
@pytest.mark.parametrize("score", [100.0, -3e4, 1e6, 1e8])
@pytest.mark.parametrize("is_causal", [False, True])
def test_huge_equal_scores(borrowed, own, backend, dtype, score, is_causal):
    target = borrowed(backend, own)
    query, key, value = make_qkv(target, (2, 4, 256, 64), kv_heads=2, dtype=dtype)
    with_equal_scores(query, key, score)
    check(target, query, key, value, is_causal=is_causal, enable_gqa=True)


@pytest.mark.parametrize("layout", ["contiguous", "sequence_major"])
@pytest.mark.parametrize("queries", [1, 4, 5])
def test_the_second_pass_of_few_queries(borrowed, layout, queries):
    target = borrowed("torch", True)
    query, key, value = make_qkv(target, (3, 2, queries, 64), keys=96, dtype=torch.float32)
    with_equal_scores(query[2:], key[2:], 1e6)
    check(target, *(in_layout(each, layout) for each in (query, key, value)))


@pytest.mark.parametrize(("backend", "own"), [("cudnn", True), ("torch", True), ("torch", False)])
@pytest.mark.parametrize("score", [1e13, -1e24])
def test_scores_whose_last_place_is_huge(borrowed, backend, own, score):
    target = borrowed(backend, own)
    query, key, value = make_qkv(target, (1, 2, 128, 64))
    with_equal_scores(query, key, score)
    check(target, query, key, value)


@with_and_without_own_kernels
@pytest.mark.parametrize("score", [1e6, 1e8])
def test_huge_scores_of_few_queries_on_many_keys(borrowed, own, score):
    target = borrowed("torch", own)
    query, key, value = make_qkv(target, (1, 2, 32, 64), keys=900)
    with_equal_scores(query, key, score)
    check_forward(target, query, key, value)


@with_and_without_own_kernels
@on_borrowed_kernels
@pytest.mark.parametrize("score_std", [1e4, 1e7])
def test_one_key_far_above_the_rest(borrowed, own, backend, dtype, score_std):
    target = borrowed(backend, own)
    query, key, _ = make_qkv(target, (1, 2, 128, 64), dtype=dtype, score_std=score_std)
    # Each query is a key, whose weight is then exactly 1.
    query, value = key.roll(5, 2), small_integers(make_qkv(target, query.shape, dtype=dtype)[2])
    results = run(target, grad_out := small_integers(make_grad_out(query, value)), query=query, key=key, value=value)
    del results["grad_query"], results["grad_key"]  # whose true value of zero leaves the rule no floor
    assert_meets_rule(results, query=query, key=key, value=value, grad_out=grad_out)


@with_and_without_own_kernels
@pytest.mark.parametrize("backend", ["cudnn", "torch"])
@pytest.mark.parametrize("layout", ["contiguous", "sequence_major", "sequence_first"])
@pytest.mark.parametrize("options", [{}, {"return_lse": True}, {"deterministic": True}], ids=str)
def test_a_few_huge_rows_among_ordinary_ones(borrowed, own, backend, layout, options):
    target = borrowed(backend, own)
    query, key, value = make_qkv(target, (3, 4, 150, 40), keys=256, kv_heads=2, dtype=torch.float16)
    with_equal_scores(query[1:2, 2:], key[1:2, 1:], 3e5, rows=slice(70, 90))
    check(target, *(in_layout(each, layout) for each in (query, key, value)), enable_gqa=True, **options)


@in_each_dtype
@in_each_band
@pytest.mark.parametrize("hidden", [False, -math.inf, -1e4], ids=str)
def test_huge_scores_under_a_mask(borrowed, dtype, band, hidden):
    target = borrowed("torch", True)
    query, key, value = make_qkv(target, (2, 2, 150, 64), keys=203, value_dim=20, dtype=dtype)
    with_equal_scores(query, key, 2e5)
    mask = normal(2, 1, 150, 203, device=target.device, seed=7) > -0.5
    mask[0, :, :9] = False
    if hidden:
        mask = query.new_zeros(mask.shape).masked_fill_(~mask, hidden)
    check(target, query, key, value, attn_mask=mask, **BANDS[band])


@with_and_without_own_kernels
@pytest.mark.parametrize("backend", ["cudnn", "torch"])
def test_huge_scores_after_another_backends_forward(borrowed, own, backend):
    target = borrowed(backend, own)
    query, key, value = make_qkv(target, (1, 2, 128, 64))
    with_equal_scores(query, key, 1e7)
    grad_out = make_grad_out(query, value)
    out, _, state = attnmux.attention_forward(query, key, value, backend="math")
    grads = attnmux.attention_backward(grad_out, query, key, value, out, state, backend=backend)
    results = dict(zip(("grad_query", "grad_key", "grad_value"), grads, strict=True))
    assert_meets_rule(results, query=query, key=key, value=value, grad_out=grad_out)


@with_and_without_own_kernels
@on_borrowed_kernels
def test_the_largest_values_beside_tiny_ones_and_an_infinity(borrowed, own, backend, dtype):
    target, finfo = borrowed(backend, own), torch.finfo(dtype)
    query, key, value = make_qkv(target, (2, 4, 256, 64), kv_heads=2, dtype=dtype, score_std=4)
    value[0, 0], value[0, 1, :, :32] = finfo.max, -finfo.max
    value[1] *= 2.0**-12 if dtype == torch.float16 else 2.0**-106
    value[0, 0, 7, 3] = math.inf
    out = target.attend(query, key, value, enable_gqa=True)
    assert not out[0, :2, :, 3].isfinite().any()
    out[0, :2, :, 3] = finfo.max
    for part, expected in ((out[0, :2], finfo.max), (out[0, 2:, :, :32], -finfo.max)):
        assert ((part.double() / expected - 1).abs() <= FLOORS[dtype]).all()
    assert_meets_rule({"out": out[1:]}, query=query[1:], key=key[1:], value=value[1:])


@with_and_without_own_kernels
@on_borrowed_kernels
def test_guards_leave_the_bits_of_earlier_rows(borrowed, own, backend, dtype):
    target = borrowed(backend, own)
    query, key, value = make_qkv(target, (2, 2, 256, 64), dtype=dtype)
    grad_out, arguments = make_grad_out(query, value), {"query": query, "key": key, "value": value, "is_causal": True}
    before = run(target, grad_out, **arguments, deterministic=True)
    query[:, :, 203:] *= 200
    key[:, :, 203:] *= 200
    after = run(target, grad_out, **arguments, deterministic=True)
    value[:, :, 203:] = torch.finfo(dtype).max
    assert torch.equal(before["grad_query"][:, :, :203], after["grad_query"][:, :, :203])
    assert torch.equal(before["out"][:, :, :203], run(target, grad_out, **arguments)["out"][:, :, :203])


@pytest.mark.gpu
@with_and_without_own_kernels
@on_borrowed_kernels
@pytest.mark.parametrize("borrowed", ["cuda"], indirect=True)
def test_a_graph_captured_on_ordinary_scores_replays_on_huge_ones(borrowed, own, backend, dtype):
    target = borrowed(backend, own)
    query, key, value = make_qkv(target, (2, 2, 256, 64), dtype=dtype)
    arguments = {"query": query, "key": key, "value": value, "grad_out": make_grad_out(query, value)}
    run(target, **arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(target, **arguments)
    graph.replay()
    assert_meets_rule(results, **arguments)
    with_equal_scores(query, key, 1e6)
    graph.replay()
    assert_meets_rule(results, **arguments)
