"""`flex_attention` against the formula, with every score in memory, and against torch's own."""

import gc
import math
import weakref
from functools import partial

import pytest
import torch
from flex_calls import BATCH, HEADS, KEYS, QUERIES, SIZES, blocks_of, causal, formula, inputs, normal, window
from stand_ins import stub_libraries
from torch.autograd import forward_ad
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_mask

import attnmux
from attnmux.backends import _registry
from attnmux.integrations.flex import _room
from attnmux.integrations.flex._call import FlexCall
from attnmux.integrations.flex._translate import translate
from attnmux.problem import Feature

pytestmark = pytest.mark.filterwarnings("ignore:.*(math|return_lse is deprecated|without torch.compile)")


def augmented(s, b, h, q, k):
    s = s / 2
    s += k % 3
    s *= 2
    return s


def aliased(s, b, h, q, k):
    term = same = (q - k) / 100
    same *= 2
    return s + term


def rectified(s, b, h, q, k):
    term = (q - k) / 100
    torch.nn.functional.relu(term, inplace=True)
    return s + term


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


class ReversedAsItIs(Reversed):
    forward = staticmethod(lambda ctx, x: x)


def with_mod(mask_mod):
    mask = blocks_of(window)
    mask.mask_mod = mask_mod
    return mask


def score_mods(device="cpu"):
    """Each with the keywords that it becomes, and the captured tensors that are learnt."""
    slopes = normal(HEADS, device=device).abs() / 8
    learnt = slopes.clone().requires_grad_()
    bias = normal(BATCH, HEADS, QUERIES + 3, KEYS + 5, device=device).requires_grad_()
    table = normal(QUERIES + KEYS, HEADS, device=device).requires_grad_()
    return {
        "identity": (lambda s, b, h, q, k: s, set(), []),
        "scale": (lambda s, b, h, q, k: -(3 * s) / 2, set(), []),
        "type check": (lambda s, b, h, q, k: s * (2 if torch.is_tensor(s) else 3), set(), []),
        "cast": (lambda s, b, h, q, k: (s + k / 128).to(s.dtype), {"attn_mask"}, []),
        "softcap": (lambda s, b, h, q, k: 2.5 * torch.tanh(s / 2.5), {"softcap"}, []),
        "negative softcap": (lambda s, b, h, q, k: (s * 0.7).tanh().mul(-3), {"softcap"}, []),
        "alibi": (lambda s, b, h, q, k: s - slopes[h] * (q - k).abs(), {"alibi_slopes"}, []),
        "rising alibi": (lambda s, b, h, q, k: torch.abs(k - q) / 64 * (b + 1) + s, {"alibi_slopes"}, []),
        "learnt alibi": (lambda s, b, h, q, k: s - learnt[h] * (q - k).abs(), {"attn_mask"}, [learnt]),
        "signed alibi": (lambda s, b, h, q, k: s + (k - q) * slopes[h], {"attn_mask"}, []),
        "bias": (lambda s, b, h, q, k: s + bias[b, h, q, k], {"attn_mask"}, [bias]),
        "shared bias": (lambda s, b, h, q, k: s + bias[1][2][q, k], {"attn_mask"}, [bias]),
        "transposed bias": (lambda s, b, h, q, k: bias[0, h, k // 2, q] - s, {"attn_mask"}, [bias]),
        "distance table": (lambda s, b, h, q, k: (s + table[q - k + KEYS, h]) / 4, {"attn_mask"}, [table]),
        "bool term": (lambda s, b, h, q, k: s + (k % 3 == 0), {"attn_mask"}, []),
        "constant": (lambda s, b, h, q, k: s + 2.0, {"attn_mask"}, []),
        "hiding": (lambda s, b, h, q, k: torch.where(k % 5 < q % 7, s, -math.inf), {"attn_mask"}, []),
        "filling": (lambda s, b, h, q, k: s.masked_fill(k > q, -math.inf), {"attn_mask"}, []),
        "hiding a NaN": (
            lambda s, b, h, q, k: torch.where(q >= k, s - (1 + q - k).log(), -math.inf) / 2,
            {"attn_mask"},
            [],
        ),
        "augmented": (augmented, {"attn_mask"}, []),
        "all": (
            lambda s, b, h, q, k: 4 * (s / 4).tanh() - (q - k).abs() * slopes[h] + bias[b, 0, 0, k] - table[q, h],
            {"softcap", "alibi_slopes", "attn_mask"},
            [bias, table],
        ),
    }


def tensors_used(*arguments):
    keywords = translate(FlexCall(*arguments, enable_gqa=True), reads_lists=True)
    return {name for name in ("softcap", "alibi_slopes", "attn_mask") if keywords[name] is not None}


@pytest.mark.parametrize("name", score_mods())
@pytest.mark.parametrize("mask_mod", [None, causal, window])
def test_a_score_mod_is_served_with_its_gradients(device, name, mask_mod):
    score_mod, keywords, captured = score_mods(device)[name]
    qkv = [tensor.requires_grad_() for tensor in inputs(device)]
    with attnmux.record() as calls:
        out = attnmux.flex_attention(*qkv, score_mod, mask_mod and blocks_of(mask_mod, device), enable_gqa=True)
    assert calls == {"math": 1} or (name in ("identity", "scale", "type check") and calls == {"torch": 1})
    assert mask_mod or tensors_used(*qkv, score_mod) == keywords
    expected = formula(*qkv, score_mod, mask_mod and create_mask(mask_mod, *SIZES, device))
    grad_out = normal(*out.shape, device=device)
    results, wanted = ([each, *torch.autograd.grad(each, qkv + captured, grad_out)] for each in (out, expected))
    torch.testing.assert_close(results, wanted, rtol=1e-6, atol=1e-6)  # an index over a number is fp32


@pytest.mark.parametrize("name", ["learnt alibi", "signed alibi", "distance table", "filling", "hiding a NaN"])
@pytest.mark.parametrize("mask_mod", [None, window])
def test_with_no_room_a_function_of_the_distance_takes_a_bias_for_each_diagonal(monkeypatch, name, mask_mod):
    monkeypatch.setattr(_room, "_LEAST", 0)
    score_mod, _, captured = score_mods()[name]
    qkv, mask = [tensor.requires_grad_() for tensor in inputs()], mask_mod and blocks_of(mask_mod)
    distances = translate(FlexCall(*qkv, score_mod, mask, enable_gqa=True), reads_lists=True)["distances"]
    assert distances.shape[2:] == (1, QUERIES + KEYS - 1)
    out = attnmux.flex_attention(*qkv, score_mod, mask, enable_gqa=True)
    expected = formula(*qkv, score_mod, mask_mod and create_mask(mask_mod, *SIZES, "cpu"))
    grad_out = normal(*out.shape)
    results, wanted = ([each, *torch.autograd.grad(each, qkv + captured, grad_out)] for each in (out, expected))
    torch.testing.assert_close(results, wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("backends", "head_dim", "is_by_distance"),
    [("hopper,math", 64, True), ("math", 64, True), ("torch,math", 64, False), ("cuda,math", 512, True)],
)
def test_on_a_gpu_distances_never_move_a_call_to_math(pretend, monkeypatch, backends, head_dim, is_by_distance):
    stub_libraries(pretend, monkeypatch)
    lacks = lambda problem: ["has no distances"] * (Feature.DISTANCE_BIAS in problem.features)  # noqa: E731
    monkeypatch.setattr(_registry.BACKENDS["torch"], "refusals", lacks)
    monkeypatch.setattr(_room, "_LEAST", 0)
    qkv = torch.zeros(3, 1, 1, 1024, head_dim, dtype=torch.bfloat16)
    with attnmux.backends.sdpa_kernel(backends.split(",")):
        keywords = translate(FlexCall(*qkv, lambda s, b, h, q, k: s + (q - k) % 7, None), reads_lists=True)
    assert (keywords["distances"] is not None) == is_by_distance


def test_a_bias_by_distance_has_second_derivatives_and_can_be_mapped(monkeypatch):
    monkeypatch.setattr(_room, "_LEAST", 0)
    query, key, value = inputs()
    tables = normal(2, QUERIES + KEYS)

    def loss(attend, table):
        return attend(query, key, value, lambda s, b, h, q, k: s + table[q - k + KEYS]).square().sum()

    def results(attend):
        table = tables[0].clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(attend, table), table, create_graph=True)
        return torch.autograd.grad(first.square().sum(), table), torch.vmap(torch.func.grad(partial(loss, attend)))(
            tables
        )

    expected = results(lambda *arguments: formula(*arguments, None))
    torch.testing.assert_close(results(partial(attnmux.flex_attention, enable_gqa=True)), expected)


@pytest.mark.parametrize(
    ("mask_mod", "keywords"),
    [(causal, {"alibi_slopes"}), (and_masks(window, lambda b, h, q, k: k <= q), {"alibi_slopes", "attn_mask"})],
)
def test_signed_alibi_is_ours_under_a_causal_mask_on_the_cpu(mask_mod, keywords):
    score_mod, qkv, mask = score_mods()["signed alibi"][0], inputs(), blocks_of(mask_mod)
    assert tensors_used(*qkv, score_mod, mask) == keywords
    out = attnmux.flex_attention(*qkv, score_mod, mask, enable_gqa=True)
    torch.testing.assert_close(out, formula(*qkv, score_mod, create_mask(mask_mod, *SIZES, "cpu")))


@pytest.mark.parametrize(
    "look_up",
    [lambda table, i, h: table[:, h][i], lambda table, i, h: table[i][h], lambda table, i, h: table[i, h]],
    ids=["column", "row", "entry"],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_table_gets_its_gradient_however_it_is_indexed(device, look_up, dtype):
    def bucket(q, k):
        return (q - k).clamp(-4, 3)

    table, qkv = normal(8, HEADS, device=device).to(dtype).requires_grad_(), inputs(device)
    _, lse = attnmux.flex_attention(
        *qkv, lambda s, b, h, q, k: s + look_up(table, bucket(q, k), h), enable_gqa=True, return_lse=True
    )
    buckets = bucket(torch.arange(QUERIES, device=device)[:, None], torch.arange(KEYS, device=device))
    expected = (qkv[0] @ qkv[1].repeat_interleave(2, 1).mT / 4 + table.double().T[:, buckets]).logsumexp(-1)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), table) for each in (lse, expected)))


def derivative(way, function, point):
    if way == "jvp":
        return torch.func.jvp(function, (point,), (point,))[1]
    if way == "dual":
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(point, point))).tangent
    if way == "grad":
        return torch.func.grad(function)(point)
    point = point.clone().requires_grad_()
    if way == "of vmap":
        return torch.autograd.grad(torch.vmap(function)(torch.stack((point, 2 * point))).sum(), point)
    return torch.autograd.grad(torch.autograd.grad(function(point), point, create_graph=True)[0].sum(), point)


@pytest.mark.parametrize("way", ["jvp", "dual", "grad", "of vmap", "second"])
@pytest.mark.parametrize("term", [lambda x, h, q, k: -x[h] * (q - k).abs(), lambda x, h, q, k: x[k % HEADS]])
def test_every_derivative_reaches_a_captured_tensor(way, term):
    def loss(attend):
        return lambda x: attend(*qkv, lambda s, b, h, q, k: s + term(x, h, q, k)).square().sum()

    qkv = inputs()
    attends = partial(attnmux.flex_attention, enable_gqa=True), partial(formula, kept=None)
    torch.testing.assert_close(*(derivative(way, loss(attend), normal(HEADS).abs() / 8) for attend in attends))


def test_mods_see_the_batch_and_the_heads_that_broadcasting_gives():
    def score_mod(s, b, h, q, k):
        return s + (b + h) * k / 128

    query, key, value = inputs()
    query, key = query[:1, :1].expand_as(query), key[:1].expand_as(key)
    out = attnmux.flex_attention(
        query[:1, :1], key[:1].repeat_interleave(2, 1), value.repeat_interleave(2, 1), score_mod
    )
    torch.testing.assert_close(out, formula(query, key, value, score_mod, None))


class Window(torch.nn.Module):
    def forward(self, b, h, q, k):
        return window(b, h, q, k)


@pytest.mark.parametrize(
    ("mask_mod", "keywords", "is_ours"),
    [
        (Window(), {}, True),
        (Window().forward, {}, True),
        (window, {"enable_gqa": 1, "return_lse": 1}, True),
        (lambda b, h, q, k: (q > k).byte(), {}, False),
    ],
    ids=["module", "method", "flags", "uint8"],
)
@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_what_torch_accepts_works_under_activate(mask_mod, keywords, is_ours):
    mask, keywords = with_mod(mask_mod), {"enable_gqa": True} | keywords
    expected = torch_flex.flex_attention(*inputs(), None, mask, **keywords)
    with attnmux.activate(), attnmux.record() as calls:
        torch.testing.assert_close(torch_flex.flex_attention(*inputs(), None, mask, **keywords), expected)
    assert (calls.total(), calls["flex"]) == (1, not is_ours)


def test_a_condition_may_be_overwritten_once_it_is_used():
    def score_mod(s, b, h, q, k):
        hides = k > q
        s = s.masked_fill(hides, -math.inf)
        hides |= k > 5
        return s + hides

    out = attnmux.flex_attention(*inputs(), score_mod, enable_gqa=True)
    torch.testing.assert_close(out, formula(*inputs(), score_mod, None))


def test_a_mask_mod_that_writes_under_another_name_is_not_taken_for_causal():
    def mask_mod(b, h, q, k):
        kept = same = q >= k
        same &= q - k < 9
        return kept

    out = attnmux.flex_attention(*inputs(), block_mask=blocks_of(mask_mod), enable_gqa=True)
    torch.testing.assert_close(out, formula(*inputs(), None, create_mask(mask_mod, *SIZES, "cpu")))


def test_an_indexed_bias_is_not_copied():
    score_mod, _, (bias,) = score_mods()["bias"]
    assert translate(FlexCall(*inputs(), score_mod), reads_lists=True)["attn_mask"].data_ptr() == bias.data_ptr()


def test_a_captured_tensor_is_freed_with_no_collection():
    def call():
        table = normal(QUERIES + KEYS)
        attnmux.flex_attention(*inputs(), lambda s, b, h, q, k: s + table[q + k], mask, enable_gqa=True)
        return weakref.ref(table)

    mask = blocks_of(window)
    call()  # which may import
    gc.disable()
    try:
        assert call()() is None
    finally:
        gc.enable()


def test_vmap_reads_the_lists_too():
    counts, indices = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[1, 0, 0], [2, 0, 0]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, indices, seq_lengths=(QUERIES, KEYS))
    query, key, value = inputs()

    def attend(query):
        return attnmux.flex_attention(query, key, value, block_mask=mask, enable_gqa=True)

    torch.testing.assert_close(torch.vmap(attend)(query[None])[0], attend(query))


@pytest.mark.parametrize(
    "keywords",
    [{}, {"scale": 0.3}, {"return_lse": True}, {"return_aux": AuxRequest()}, {"return_aux": AuxRequest(lse=True)}],
    ids=str,
)
def test_the_results_are_torchs(keywords):
    mods = score_mods()["softcap"][0], blocks_of(lambda b, h, q, k: k < q)
    arguments = *(tensor.float() for tensor in inputs()), *mods
    result = attnmux.flex_attention(*arguments, enable_gqa=True, **keywords)
    expected = torch_flex.flex_attention(*arguments, enable_gqa=True, **keywords)
    torch.testing.assert_close(result, expected)
    assert not isinstance(result, tuple) or type(result[1]) is type(expected[1])


@pytest.mark.parametrize(
    ("score_mod", "keywords", "reason"),
    [
        (lambda s, b, h, q, k: s * s, {}, "score_mod uses the score other than once in mul"),
        (lambda s, b, h, q, k: (s + k / 100).tanh(), {}, "score_mod has a tanh that is no scale, softcap or bias"),
        (lambda s, b, h, q, k: s * (h + 1), {}, "score_mod has a mul that"),
        (lambda s, b, h, q, k: 1 / (s + 9), {}, "score_mod has a truediv that"),
        (lambda s, b, h, q, k: torch.add(s, k / 100, alpha=2), {}, "score_mod gives keywords to add"),
        (lambda s, b, h, q, k: torch.where(q > k, s, -1.0), {}, "score_mod has a where that"),
        (lambda s, b, h, q, k: s.clone().add_(1), {}, "score_mod cannot be traced (TypeError: add_ writes in place)"),
        (aliased, {}, "score_mod cannot be traced (TypeError: a value is changed in place"),
        (rectified, {}, "score_mod cannot be traced (TypeError: relu writes in place)"),
        (lambda s, *_: Reversed.apply(s), {}, "score_mod cannot be traced (TypeError: mul is under no_grad or in"),
        (lambda s, *_: ReversedAsItIs.apply(s), {}, "score_mod cannot be traced (TypeError: view_as is under"),
        (None, {"return_aux": AuxRequest(max_scores=True)}, "max_scores is asked for"),
    ],
)
def test_anything_else_goes_to_torch_and_is_said_to(score_mod, keywords, reason):
    explanation = attnmux.explain_flex(*inputs(), score_mod, enable_gqa=True, **keywords)
    assert explanation.backend == "flex"
    assert explanation.refusals["hopper"][0].startswith(reason)
    assert repr(explanation).splitlines()[-1].split() == ["flex", "chosen"]


def test_a_cast_of_the_score_is_served_only_if_it_changes_nothing():
    def backend(dtype):
        qkv = [tensor.to(dtype) for tensor in inputs()]
        return attnmux.explain_flex(*qkv, lambda s, b, h, q, k: s.float().tanh(), enable_gqa=True).backend

    assert [*map(backend, (torch.bfloat16, torch.float32, torch.float64))] == ["math", "math", "flex"]


def test_record_counts_a_call_that_went_to_torch():
    with attnmux.record() as calls:
        attnmux.flex_attention(*inputs(), lambda s, b, h, q, k: s.relu(), enable_gqa=True)
    assert calls == {"flex": 1}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": torch.zeros(4, 150, 16).double()}, ValueError, r"query must be \(batch, heads, length, head dim\)"),
        ({"key": None}, TypeError, "key must be a tensor, got NoneType"),
        ({"score_mod": causal}, TypeError, r"score_mod must be a function of \(score, batch, head, query, key\)"),
        ({"block_mask": with_mod(augmented)}, TypeError, r"mask_mod must be a function of \(batch, head, query, key\)"),
        ({"return_aux": True}, TypeError, "return_aux must be an AuxRequest or None, got bool"),
        ({"score_mod": 3}, TypeError, "score_mod must be a function or None, got int"),
        ({"score_mod": lambda s, b, h, q, k: s + torch.ones(7)}, TypeError, "score_mod must add one number"),
        ({"block_mask": torch.ones(150, 270)}, TypeError, "block_mask must be a BlockMask or None, got Tensor"),
        ({"block_mask": 3, "return_aux": AuxRequest(max_scores=True)}, TypeError, "block_mask must be a BlockMask"),
        ({"query": normal(2, 4, 1, 16)}, ValueError, r"lengths \(150, 270\), but the call has \(1, 270\)"),
        ({"return_lse": True, "return_aux": AuxRequest()}, ValueError, "return_lse or return_aux, not both"),
    ],
)
def test_a_bad_argument_is_named(change, error, words):
    arguments = dict(zip(("query", "key", "value"), inputs(), strict=True), block_mask=blocks_of(causal))
    with pytest.raises(error, match=words):
        attnmux.flex_attention(**arguments | change, enable_gqa=True)


def test_activate_serves_torchs_eager_calls_as_torch_does():
    def mask_mod(b, h, q, k):
        return q - k >= -200 * h  # which the lists, made for head 0, contradict

    arguments = *(tensor.float() for tensor in inputs()), score_mods()["softcap"][0], blocks_of(mask_mod)
    original = torch_flex.flex_attention
    expected = original(*arguments, enable_gqa=True)
    with attnmux.activate(), attnmux.record() as calls:
        attend = torch_flex.flex_attention
        torch.testing.assert_close(attend(*arguments, enable_gqa=True), expected)
        assert calls == {"math": 1}
    with attnmux.record() as later:
        attend(*arguments, enable_gqa=True)
    assert (calls, later, torch_flex.flex_attention) == ({"math": 1}, {}, original)


@pytest.mark.gpu
def test_a_replayed_graph_reads_the_captured_tensors_anew():
    qkv, period = [tensor.bfloat16() for tensor in inputs("cuda")], torch.tensor([3], device="cuda")
    mask, graph = blocks_of(lambda b, h, q, k: (q + k) % period[0] == 0, "cuda"), torch.cuda.CUDAGraph()
    attnmux.flex_attention(*qkv, block_mask=mask, enable_gqa=True)
    with torch.cuda.graph(graph):
        out = attnmux.flex_attention(*qkv, block_mask=mask, enable_gqa=True)
    period.fill_(4)
    graph.replay()
    assert torch.equal(out, attnmux.flex_attention(*qkv, block_mask=mask, enable_gqa=True))
