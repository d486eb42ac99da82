"""`torch.compile(backend="attnmux")`: what it fuses, with the same results, and what it leaves."""

import math

import pytest
import torch
from model_checks import assert_as_accurate, check_model, output_and_gradients, served
from tiny_models import LAYERS, build, hidden_states, tokens
from torch import einsum, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import attnmux
from attnmux.backends._math.attention import Math
from attnmux.integrations import rewriter
from attnmux.problem import Feature

CPU = torch.device("cpu")
B, H, L, S, D = 2, 4, 6, 10, 8
INF = math.inf


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, compiler="eager", **options):
    """Without Inductor, whose C++ takes seconds to build."""
    return torch.compile(function, backend=rewriter.Backend(compiler), fullgraph=True, **options)


class Inputs:
    def __init__(self, queries=L, keys=S):
        generator = torch.Generator().manual_seed(0)
        shapes = {"q": (B, H, queries, D), "k": (B, H, keys, D), "v": (B, H, keys, D), "bias": (H, queries, keys)}
        shapes |= {"k2": (B, 2, keys, D), "v2": (B, 2, keys, D), "gain": (H, 1, 1)}
        self.leaves = {
            name: torch.randn(shape, generator=generator, requires_grad=True) for name, shape in shapes.items()
        }
        vars(self).update(self.leaves)
        self.keep = torch.rand(B, 1, queries, keys, generator=generator) < 0.7
        self.keep[..., 0] = True
        self.holes = self.keep.clone()  # with a row that has no key
        self.holes[0, 0, 2] = False


def scores(x):
    return x.q @ x.k.transpose(-2, -1) / math.sqrt(x.q.size(-1))


def mix(scores, x):
    return scores.softmax(-1) @ x.v


def repeat_kv(t):
    return t[:, :, None].expand(B, 2, 2, -1, D).reshape(B, H, -1, D)


def above(x, diagonal=1):
    return torch.ones(x.q.size(-2), x.k.size(-2), dtype=torch.bool).triu(diagonal)


def in_place(x):
    s = torch.matmul(x.q, x.k.mT)
    s *= 0.3
    s.masked_fill_(~x.keep, -INF)
    s += x.bias
    return mix(s, x)


def bmm_with_views(x):
    s = torch.bmm(x.q.flatten(0, 1) * 0.3, x.k.flatten(0, 1).transpose(1, 2))
    s = s.view(B, H, L, S) + x.bias
    return torch.bmm(F.softmax(s.view(-1, L, S), dim=-1), x.v.flatten(0, 1)).view(B, H * L, D)


def baddbmm(x):
    s = torch.baddbmm(x.bias, x.q[0], x.k[0].mT, alpha=0.3)
    return torch.bmm(nn.Softmax(dim=2)(s), x.v[0])


def tokens_first(x):
    q, k, v = x.q.transpose(1, 2), *(t.transpose(1, 2).repeat_interleave(2, dim=2) for t in (x.k2, x.v2))
    weights = torch.softmax(einsum("b j h d, b i h d -> b h i j", k, q) * 0.3, dim=-1)
    return einsum("bhij,bjhd->bihd", weights, v)


def shifted(maximum):
    def attend(x):
        s = scores(x)
        return mix(s - maximum(s), x)

    return attend


def mask_like_scores(x):
    s = scores(x)
    return mix(s.masked_fill(torch.ones_like(s).tril() == 0, -INF), x)


FUSED = {
    "plain": (lambda x: mix(scores(x), x), "plain"),
    "result viewed": (lambda x: mix(x.q.mT.contiguous().mT @ x.k.mT, x).view(-1), "plain"),
    "scaled query and key": (lambda x: mix((0.5 * x.q) @ (x.k.transpose(2, 3) / -2), x), "plain"),
    "a gain for each head": (lambda x: mix(scores(x) * x.gain, x), "plain"),
    "einsum": (
        lambda x: einsum("...ij,...jd->...id", einsum("...id,...jd->...ij", x.q, x.k).softmax(-1), x.v),
        "plain",
    ),
    "one shared head": (lambda x: mix(einsum("bhid,bjd->bhij", x.q, x.k[:, 0]), x), "plain"),
    "tokens first": (tokens_first, "grouped heads"),
    "repeated heads": (lambda x: (x.q @ repeat_kv(x.k2).mT).softmax(-1) @ repeat_kv(x.v2), "grouped heads"),
    "tiled heads": (lambda x: (x.q @ x.k2.repeat(1, 2, 1, 1).mT).softmax(-1) @ x.v2.repeat(1, 2, 1, 1), "plain"),
    "bmm with views": (bmm_with_views, "float mask"),
    "baddbmm": (baddbmm, "float mask"),
    "bias, then scale": (lambda x: mix((x.bias + scores(x) - x.bias[0]) / 3, x), "float mask"),
    "in place": (in_place, "float mask"),
    "masked_fill": (lambda x: mix(scores(x).masked_fill(x.keep == 0, float("-inf")), x), "bool mask"),
    "where": (lambda x: mix(torch.where(x.keep, scores(x), torch.tensor(-INF)), x), "bool mask"),
    "where, inverted": (lambda x: mix(torch.where(~x.keep, -1e9, scores(x)), x), "bool mask"),
    "a row filled with -1e4": (lambda x: mix(scores(x).masked_fill(~x.holes, -1e4), x), "bool mask"),
    "a filled row and a bias": (lambda x: mix((scores(x) + x.bias).masked_fill(~x.holes, -1e9), x), "float mask"),
    "a bias as low as the fill": (
        lambda x: mix((scores(x) + ~x.holes * -1e30).masked_fill(above(x), -1e30), x),
        "float mask",
    ),
    "two fills": (lambda x: mix(scores(x).masked_fill(~x.holes, -1e9).masked_fill(above(x), -INF), x), "float mask"),
    "triangle": (lambda x: mix(scores(x).masked_fill(above(x), -INF), x), "causal"),
    "triangle like the scores": (mask_like_scores, "causal"),
    "added triangle": (lambda x: mix(scores(x) + torch.full((L, S), -1e9).triu(S - L + 1), x), "causal"),
    "shifted triangle": (lambda x: mix(scores(x).masked_fill(above(x, 2), -INF), x), "bool mask"),
    "triangle and bias": (lambda x: mix(scores(x).masked_fill(above(x), -INF) + x.bias, x), "causal, float mask"),
    "softcap": (lambda x: mix(torch.tanh(scores(x) / 1.5) * 1.5 + x.bias, x), "float mask, softcap"),
    "negative softcap": (lambda x: mix(-2 * scores(x).tanh(), x), "softcap"),
    "minus amax": (shifted(lambda s: s.amax(dim=-1, keepdim=True).detach()), "plain"),
    "minus max": (shifted(lambda s: s.max(-1, keepdim=True).values), "plain"),
    "idle dropout": (lambda x: F.dropout(scores(x).softmax(-1), 0.5, training=False) @ x.v, "plain"),
}


def check(function, call, x, calls):
    expected = output_and_gradients(function(x), x.leaves)
    with served(calls):
        out = call(x)
    assert out.stride() == expected["output"].stride()
    assert_as_accurate(output_and_gradients(out, x.leaves), expected, expected)


@pytest.mark.parametrize("form", FUSED)
def test_fuses(form):
    function, features = FUSED[form]
    with rewriter.report() as report:
        check(function, compiled(function), Inputs(), 1)
    assert [(finding.fused, finding.detail) for finding in report] == [(True, features)]
    assert report[0].where.startswith(f"{__file__}:")


def weights_returned(x):
    weights = scores(x).softmax(-1)
    return torch.cat((weights @ x.v, weights), -1)


def scores_returned(x):
    s = scores(x)
    return torch.cat((mix(s, x), s), -1)


def scores_written_through_a_view(x):
    s = scores(x)
    s[..., 0] = 0
    return mix(s, x)


def query_changed_meanwhile(x):
    q = x.q.detach().clone()
    weights = (q @ x.k.detach().mT).softmax(-1)
    q[0].zero_()
    return weights @ x.v + q


def weights_without_gradient(x):
    with torch.no_grad():
        weights = scores(x).softmax(-1)
    return weights @ x.v


LEFT = {
    "weights returned": (weights_returned, "the weights are used elsewhere"),
    "scores returned": (scores_returned, "the scores are used elsewhere"),
    "scores written": (scores_written_through_a_view, "the scores are used elsewhere"),
    "query changed": (query_changed_meanwhile, "changed in place"),
    "no_grad": (weights_without_gradient, "gradient mode"),
    "detached": (lambda x: scores(x).softmax(-1).detach() @ x.v, "`detach` is no part"),
    "other axis": (lambda x: scores(x).softmax(-2) @ x.v, "not over the last"),
    "transposed weights": (lambda x: einsum("bhij,bhid->bhjd", scores(x).softmax(-1), x.q), "softmax's axis"),
    "weights on the right": (lambda x: x.q.mT @ scores(x).softmax(-1), "not the left side"),
    "mild fill": (lambda x: mix(scores(x).masked_fill(~x.keep, -5.0), x), "replaced by -5 may keep some weight"),
    "fill scaled down": (lambda x: mix(scores(x).masked_fill(~x.keep, -1e4) / 5000, x), "may keep some weight"),
    "fill by a tensor": (lambda x: mix(torch.where(x.keep, scores(x), x.bias), x), "not a constant"),
    "cap after mask": (lambda x: mix((scores(x) + x.bias).tanh(), x), "before any mask"),
    "multiplied mask": (lambda x: mix(scores(x) * x.keep, x), "a tensor scales the scores"),
    "sign flipped after mask": (lambda x: mix(scores(x).masked_fill(~x.keep, INF) * -1, x), "scaled by -1"),
    "float64 softmax": (lambda x: scores(x).softmax(-1, dtype=torch.float64).float() @ x.v, "torch.float64"),
    "no product": (lambda x: mix(x.bias, x), "not from a product"),
}


@pytest.mark.parametrize("form", LEFT)
def test_leaves(form):
    function, reason = LEFT[form]
    with rewriter.report() as report:
        check(function, compiled(function), Inputs(), 0)
    assert not report.fused and reason in report.skipped[0].detail
    assert str(report).startswith("attnmux fused 0 of 1 softmax calls\n   1 left ") and reason in str(report)


def test_a_mask_written_through_a_view_is_no_triangle():
    def attend(x):
        hidden = above(x)
        hidden[:, -1] = False
        return mix(scores(x).masked_fill(hidden, -INF), x)

    check(attend, compiled(attend), Inputs(), 1)


def test_a_key_changed_after_its_repeat_is_read_as_repeated():
    def attend(x):
        key = x.k2.clone()
        repeated = repeat_kv(key)
        key.mul_(2)
        return mix(x.q @ repeated.mT, x)

    check(attend, compiled(attend), Inputs(), 1)


def test_leaves_what_only_math_would_serve_on_a_gpu(pretend):
    class NoBiasGradient(Math):
        name = "hopper"

        def refusals(self, problem):
            return ["has no gradient for attn_mask"] if Feature.MASK_GRADIENT in problem.features else []

    pretend("sm_90", NoBiasGradient())
    attnmux.backends.enable("torch", False)
    attnmux.backends.enable("cudnn", False)

    def attend(x):
        return mix(scores(x) + x.bias, x) + mix(scores(x) + x.bias.detach(), x)

    with rewriter.report() as report:
        check(attend, compiled(attend), Inputs(), 1)
    assert [finding.fused for finding in report] == [False, True]
    assert "no fused backend takes the call (hopper: has no gradient for attn_mask" in report[0].detail


def test_dropout_keeps_its_rate():
    def attend(q):
        return nn.Dropout(0.25)((q @ q.mT).softmax(-1)) @ torch.eye(64)

    with rewriter.report() as report, served(1):
        weights = compiled(attend, "aot_eager")(torch.zeros(16, 64, 64))
    assert report[0].detail == "dropout"
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 48]))
    assert abs((weights == 0).float().mean() - 0.25) < 0.01


@pytest.mark.parametrize("how", ["fp32 softmax", "fp32 scores", "autocast"])
def test_mixed_precision(how):
    def attend(x):
        if how == "autocast":
            with torch.autocast("cpu", torch.bfloat16):
                return mix(scores(x) + x.bias, x)
        q, k, v = x.q.bfloat16(), x.k.bfloat16(), x.v.bfloat16()
        s = q.float() @ k.float().mT if how == "fp32 scores" else q @ k.mT
        return F.softmax(s / D**0.5 + x.bias.to(s.dtype), dim=-1, dtype=torch.float32).type_as(v) @ v

    x = Inputs()
    with served(1):
        ours = compiled(attend, "aot_eager")(x)
    assert_as_accurate(*[output_and_gradients(out, x.leaves) for out in (ours, attend(x), mix(scores(x) + x.bias, x))])


def test_inside_a_checkpoint():
    def attend(x):
        return checkpoint(FUSED["triangle"][0], x, use_reentrant=False)

    with rewriter.report() as report:
        check(attend, compiled(attend, "aot_eager"), Inputs(), 1)
    assert report[0].detail == "causal"


def test_a_triangle_that_holds_only_for_some_lengths():
    def attend(x):
        return mix(scores(x).masked_fill(above(x) | ~above(x, -7), -INF), x)

    function = compiled(attend, "aot_eager", dynamic=True)
    with rewriter.report() as report:
        for queries, keys in ((6, 10), (7, 11), (12, 14), (5, 9), (13, 15)):
            check(attend, function, Inputs(queries, keys), 1)
    assert [finding.detail for finding in report][:2] == ["causal", "bool mask"]


class Block(nn.Module):
    """Attention as tutorials write it, with its triangle in a buffer."""

    def __init__(self, width=128, heads=2, context=32):
        super().__init__()
        self.heads, self.qkv, self.out, self.drop = (
            heads,
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
            nn.Dropout(0.1),
        )
        self.register_buffer("visible", torch.ones(context, context).tril().view(1, 1, context, context))

    def forward(self, hidden):
        batch, length, width = hidden.size()
        q, k, v = self.qkv(hidden).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        weights = weights.masked_fill(self.visible[:, :, :length, :length] == 0, float("-inf"))
        attended = self.drop(F.softmax(weights, dim=-1)) @ v
        return hidden + self.out(attended.transpose(1, 2).contiguous().view(batch, length, width))


def check_compiled(model, run, device, backend, features):
    def under_attnmux(model):
        with rewriter.report() as report, served(LAYERS, device):
            out = torch.compile(run, backend=backend, fullgraph=True)(model)
        assert [finding.detail for finding in report] == [features] * LAYERS, str(report)
        return out

    check_model(model, run, under_attnmux, device)


def test_hand_written_gpt(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(96, 128), *[Block() for _ in range(LAYERS)]).eval()
    ids = tokens(device)["input_ids"][:, :24]
    backend = "attnmux" if device.type == "cpu" else rewriter.Backend("aot_eager")  # Triton would take far longer
    check_compiled(model, lambda model: model(ids), device, backend, "causal" if device.type == "cpu" else "bool mask")


@torch.no_grad()
def test_a_buffer_that_stops_being_a_triangle():
    torch.manual_seed(0)
    block, other, hidden = Block().eval(), Block().eval(), torch.randn(2, 24, 128)
    other.visible.triu_(-3)
    function = compiled(lambda block, hidden: block(hidden))

    def check_block(block, backend):
        with served(1) as calls:
            torch.testing.assert_close(function(block, hidden), block(hidden))
        assert calls == {backend: 1}

    check_block(block, "torch")  # on the CPU only `math` takes a mask
    check_block(other, "math")
    block.visible.fill_(1)
    check_block(block, "math")
    block.visible.tril_()
    check_block(block, "torch")
    block.visible.data.fill_(1)
    check_block(block, "math")
    block.visible.data.tril_()
    check_block(block, "torch")
    block.visible.numpy()[..., 0, 5] = 1
    check_block(block, "math")


@pytest.mark.parametrize(
    "name, padding, features",
    [
        ("gpt2", None, "causal"),
        ("llama", "left", "float mask, grouped heads"),
        ("bert", "right", "float mask"),
    ],
)
def test_transformers_eager_attention(name, padding, features, device):
    pytest.importorskip("transformers")
    inputs = tokens(device, padding) | {"use_cache": False}
    if padding is None:
        inputs |= {"attention_mask": None, "use_cache": True}  # with no cache, the mask also looks for packing
    backend = rewriter.Backend("aot_eager")
    check_compiled(build(name), lambda model: hidden_states(model, inputs), device, backend, features)
