"""Masks, bands and head dims on `cudnn`, and the repairs that they need."""

import math

import pytest
import simulated_kernels
import torch
from checks import assert_meets_rule, assert_same_bits, check, check_forward, check_out, run
from inputs import PEAKED, in_layout, make_grad_out, make_qkv, normal
from targets import in_half_dtypes

import attnmux
from attnmux.backends import _device, _registry, _selftest
from attnmux.backends._torch import cudnn_biased, cudnn_ops, unsound_rows
from attnmux.problem import Problem

BANDS = {
    "full": {},
    "causal": {"is_causal": True},
    "bottom-right": {"is_causal": True, "causal_align": "bottom_right"},
    "window": {"window": (40, 9)},
}
FROZEN = {"frozen": ("attn_mask",)}  # so that cuDNN's own backward runs, if the band allows
in_each_band = pytest.mark.parametrize("band", BANDS)


@pytest.fixture
def target(borrowed):
    return borrowed("cudnn", True)


@pytest.fixture
def seen(monkeypatch):
    """The bias of each call of cuDNN, and whether each look for unsound rows found any."""
    found = {"sdpa_cudnn": [], "sdpa_cudnn_backward": [], "mark": []}

    def watch(module, name, pick):
        def watched(*arguments, **options):
            result = function(*arguments, **options)
            found[name].append(pick(arguments, result))
            return result

        function = getattr(module, name)
        monkeypatch.setattr(module, name, watched)

    def start():
        watch(cudnn_ops, "sdpa_cudnn", lambda arguments, result: arguments[3])
        watch(cudnn_ops, "sdpa_cudnn_backward", lambda arguments, result: arguments[8])
        watch(unsound_rows, "mark", lambda arguments, result: bool(result[1].any()))
        return found

    return start


def left_padding(target, keys, *starts):
    return torch.arange(keys, device=target.device) >= torch.tensor(starts, device=target.device).view(-1, 1, 1, 1)


def as_bias(mask, dtype, hidden=-math.inf):
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, hidden)


@in_each_band
@pytest.mark.parametrize(("queries", "keys", "dtype"), [(150, 203, torch.bfloat16), (200, 136, torch.float16)], ids=str)
def test_masks_of_every_shape(target, band, queries, keys, dtype):
    qkv = make_qkv(target, (2, 4, queries, 40), keys=keys, kv_heads=2, value_dim=24, dtype=dtype)
    arguments = {"enable_gqa": True, **BANDS[band]}
    for shape in [(2, 4, queries, keys), (2, 1, 1, keys), (queries, keys), (4, queries, 1)]:
        bias = normal(*shape, dtype=dtype, device=target.device, seed=7)
        check(target, *qkv, attn_mask=bias > -0.5, **arguments)
        bias = bias.masked_fill(bias < -0.5, -math.inf)
        check(target, *qkv, attn_mask=bias, **arguments, **FROZEN)
        check(target, *qkv, attn_mask=bias, return_lse=True, **arguments, **FROZEN if shape[-1] == 1 else {})


@pytest.mark.parametrize("layout", ["transposed", "odd_rows", "offset_1", "same_heads", "same_rows"])
def test_a_bias_in_any_layout(target, layout):
    qkv, bias = make_qkv(target, (2, 2, 72, 64), keys=80), normal(2, 2, 72, 80, device=target.device, seed=7)
    check(target, *qkv, attn_mask=in_layout(bias, layout), **FROZEN)
    check_out(target, *qkv, "sequence_major", attn_mask=in_layout(bias, layout))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("rows", [1, 300])
def test_rows_with_no_key_need_no_second_pass(target, seen, is_causal, rows):
    qkv = make_qkv(target, (3, 2, 300, 64), score_std=4)
    mask = left_padding(target, 300, 0, 140, 300).repeat(1, 1, rows, 1)
    check(target, *qkv, attn_mask=mask, is_causal=is_causal)  # which also gets any self-test over with
    found = seen()
    results = check(target, *qkv, attn_mask=mask, is_causal=is_causal)
    assert not any(result[2].any() for result in results.values())
    assert not results["out"][1, :, : 140 * is_causal].any() and not results["grad_value"][1, :, :140].any()
    assert [bias.shape for name in ("sdpa_cudnn", "sdpa_cudnn_backward") for bias in found[name]] == [mask.shape] * 2
    assert found["mark"] == [False] * 3


@in_half_dtypes
@pytest.mark.parametrize("hidden", [-300.0, -1e4, "min"])
@pytest.mark.parametrize("band", ["full", "causal", "window"])
def test_rows_that_lie_under_a_finite_bias(target, dtype, hidden, band):
    bias = as_bias(left_padding(target, 150, 70, 150), dtype, torch.finfo(dtype).min if hidden == "min" else hidden)
    check(target, *make_qkv(target, (2, 2, 150, 64), dtype=dtype), attn_mask=bias, **BANDS[band], **FROZEN)


@in_half_dtypes
def test_the_padding_of_tiles_overflows_nowhere(target, dtype):
    query, key, value = make_qkv(target, (2, 2, 150, 64), keys=192, dtype=dtype)
    slopes = torch.tensor([0.01, 0.5], device=target.device).view(2, 1, 1)
    check(target, query, key, value, attn_mask=(slopes * torch.arange(192).to(slopes)).to(dtype), **FROZEN)
    query[..., 0], key[..., 0] = 1, -960
    check(target, query, key, value, attn_mask=left_padding(target, 192, 0, 5))


@in_half_dtypes
@in_each_band
@pytest.mark.parametrize("is_masked", [False, True])
def test_huge_scores_after_either_forward(target, dtype, band, is_masked):
    query, key, value = make_qkv(target, (2, 2, 150, 64), keys=203, value_dim=24, dtype=dtype)
    query[..., 0], key[..., 0] = 0, 1200
    query[1, 0] = 0
    query[1, 0, :, 0] = torch.linspace(900, 1300, 150, device=target.device)
    mask, grad_out = left_padding(target, 203, 0, 20) if is_masked else None, make_grad_out(query, value)
    arguments = {"attn_mask": mask, **BANDS[band]}
    check(target, query, key, value, **arguments)
    out, _, state = attnmux.attention_forward(query, key, value, **arguments, backend="math")
    grads = attnmux.attention_backward(grad_out, query, key, value, out, state, **arguments, backend="cudnn")
    results = dict(zip(("grad_query", "grad_key", "grad_value"), grads, strict=True))
    assert_meets_rule(results, query=query, key=key, value=value, grad_out=grad_out, **arguments)


@in_half_dtypes
def test_the_largest_values_under_a_mask(target, dtype):
    query, key, value = make_qkv(target, (2, 2, 150, 64), dtype=dtype)
    out = target.attend(query, key, value.fill_(torch.finfo(dtype).max), attn_mask=left_padding(target, 150, 0, 70))
    torch.testing.assert_close(out, value, rtol=torch.finfo(dtype).eps, atol=0)


def test_nan_in_a_query_spoils_its_row_if_that_has_a_key(target):
    query, key, value = make_qkv(target, (2, 2, 150, 64))
    mask = left_padding(target, 150, 0, 70)
    query[1, 1, 9, 5] = query[0, 1, 33, 5] = math.nan
    out = target.attend(query, key, value, attn_mask=mask, is_causal=True)
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 1, 33]]


@pytest.mark.parametrize("band", ["causal", "window"])
@pytest.mark.parametrize("std", [16, 3000])
def test_padding_changes_no_row(target, band, std):
    def real_rows():
        results = run(target, grad_out, query=query, key=key, value=value, **arguments)
        return {name: results[name][:, :, 37:] for name in ("out", "grad_query")}

    query, key, value = make_qkv(target, (1, 2, 200, 64), score_std=8)
    arguments = {"attn_mask": left_padding(target, 200, 37), "deterministic": True, **BANDS[band]}
    grad_out = make_grad_out(query, value)
    before = real_rows()
    for tensor in (query, key, value):
        tensor[:, :, :37] *= std
    assert_same_bits(before, real_rows())


@pytest.mark.parametrize(
    ("queries", "keys", "arguments"),
    [
        (513, 513, {"window": (70, 0)}),
        (700, 129, {"window": (5, 140)}),
        (600, 200, BANDS["bottom-right"]),
        (300, 700, {"window": (200, None), "causal_align": "bottom_right"}),
    ],
    ids=["lone-query", "past-the-keys", "before-the-keys", "open-right"],
)
def test_bands_across_chunks(target, monkeypatch, queries, keys, arguments):
    monkeypatch.setattr(cudnn_biased, "_CHUNK", 256)
    qkv = make_qkv(target, (2, 2, queries, 32), keys=keys, score_std=4)
    check(target, *qkv, return_lse=True, **arguments)
    for shape in [(2, 1, 1, keys), (queries, keys), (queries, 1)]:
        mask = normal(*shape, device=target.device, seed=7) > -1
        check_forward(target, *qkv, attn_mask=mask, return_lse=True, **arguments)


def test_a_windows_bias_does_not_grow_with_the_length(target, seen):
    found, sizes = seen(), []
    for tokens in (3072, 6144):
        qkv = make_qkv(target, (1, 1, tokens, 8))
        target.attend(*qkv, window=(100, 28), attn_mask=left_padding(target, tokens, 9))
        sizes.append(max(bias.numel() for bias in found["sdpa_cudnn"]))
    assert sizes == [1024 * 1280] * 2


@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 128), (192, 128), (64, 256), (136, 136), (256, 256)])
def test_head_dims(target, head_dim, value_dim):
    for keys in (256, 203):
        qkv = make_qkv(target, (2, 2, 150, head_dim), keys=keys, kv_heads=1, value_dim=value_dim, score_std=PEAKED)
        if attnmux.explain(*qkv, enable_gqa=True).refusals.get("cudnn"):
            assert _device.architecture(qkv[0].device) != "sm_90"
            pytest.skip("cuDNN lacks these head dims on this GPU")
        check(target, *(in_layout(each, "sequence_major") for each in qkv), enable_gqa=True)
    check(target, *qkv, attn_mask=left_padding(target, 203, 0, 70), enable_gqa=True)


def test_what_cannot_be_made_right_is_refused(borrowed):
    qkv = make_qkv(target := borrowed("cudnn", True), (1, 2, 70, 64))
    bias = normal(70, 70, device=target.device)

    def reasons(**arguments):
        return attnmux.explain(*qkv, **arguments).refusals.get("cudnn")

    assert not reasons(attn_mask=bias)
    assert reasons(attn_mask=bias.float()) == ["needs a float attn_mask in the query's dtype, got float32"]
    borrowed("cudnn", False)
    unguarded = ["needs hopper, cuda or aotriton to guard its masks and windows"]
    assert reasons(attn_mask=bias) == reasons(window=(3, 3)) == unguarded
    assert not reasons(is_causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("borrowed", ["cuda"], indirect=True)
@pytest.mark.parametrize("band", ["causal", "window"])
def test_a_graph_follows_its_mask(target, band):
    query, key, value = make_qkv(target, (2, 2, 200, 64))
    bias = query.new_zeros(2, 1, 1, 200)
    arguments = {"query": query, "key": key, "value": value, "grad_out": make_grad_out(query, value)}
    arguments |= {"attn_mask": bias, **BANDS[band]}
    run(target, **arguments, **FROZEN)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(target, **arguments, **FROZEN)
    for hidden in (-math.inf, torch.finfo(bias.dtype).min, 0):
        bias[1, ..., :70] = hidden
        graph.replay()
        assert_meets_rule(results, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("borrowed", ["cuda"], indirect=True)
def test_the_self_test_passes(target):
    device, backend = torch.device("cuda", torch.cuda.current_device()), _registry.BACKENDS["cudnn"]
    assert _selftest.find_bias_fault(backend, Problem(device, torch.bfloat16, 64, 64)) is None


def by_the_first_head(bias):
    return bias[:, :1]


def by_rows_alone(bias):
    return bias if bias.shape[2] > 1 else torch.zeros_like(bias)


@pytest.mark.parametrize(("op", "place"), [("sdpa_cudnn", 3), ("sdpa_cudnn_backward", 8)])
@pytest.mark.parametrize("misread", [by_the_first_head, by_rows_alone])
def test_a_misread_bias_fails_the_self_test_and_leaves_plain_calls(pretend, monkeypatch, op, place, misread):
    def faulty(*arguments, **options):
        bias = arguments[place]
        if bias is not None:
            bias = cudnn_ops._aligned(misread(bias))
        return kernel(*arguments[:place], bias, *arguments[place + 1 :], **options)

    def server(**arguments):
        with attnmux.record() as calls:
            attnmux.scaled_dot_product_attention(query, query, query, **arguments, backend=["cudnn", "math"])
        return list(calls)

    simulated_kernels.install(pretend, monkeypatch, "sm_100")
    query, kernel = normal(1, 2, 70, 64, device="cpu"), getattr(cudnn_ops, op)
    assert server(window=(3, 3)) == ["cudnn"]
    monkeypatch.setattr(cudnn_ops, op, faulty)
    query = query.half()
    with pytest.warns(UserWarning, match="masks and windows turned off"):
        assert server(window=(3, 3)) == ["math"]
    assert server(is_causal=True) == ["cudnn"]


def test_on_blackwell_cudnn_comes_first_for_a_mask_but_not_for_a_window(pretend, monkeypatch):
    simulated_kernels.install(pretend, monkeypatch, "sm_100")
    monkeypatch.setattr(attnmux.backends, "benchmark", False)
    query = normal(1, 2, 70, 64, device="cpu")
    assert attnmux.explain(query, query, query, query[0, 0, :, 0] > 0).backend == "cudnn"
    assert attnmux.explain(query, query, query, window=(3, 0)).backend == "cuda"


def test_wide_heads_get_a_self_test_of_their_own(pretend, monkeypatch):
    def faulty(query, *rest, **options):
        return kernel(query.flip(2) if query.shape[3] > 128 else query, *rest, **options)

    simulated_kernels.install(pretend, monkeypatch, "sm_100")
    kernel = cudnn_ops.sdpa_cudnn
    monkeypatch.setattr(cudnn_ops, "sdpa_cudnn", faulty)
    wide, value = (normal(1, 2, 70, width, device="cpu") for width in (192, 128))
    attnmux.scaled_dot_product_attention(value, value, value, backend="cudnn")
    with pytest.warns(UserWarning, match="failed its self-test"), pytest.raises(attnmux.NoBackendError):
        attnmux.scaled_dot_product_attention(wide, wide, value, backend="cudnn")
