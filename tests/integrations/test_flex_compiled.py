"""Compiled calls of our `flex_attention`, and of torch's under `activate`."""

from functools import partial

import pytest
import torch
from flex_calls import HEADS, KEYS, QUERIES, SIZES, blocks_of, causal, formula, inputs, normal, window
from hidden_names import hidden
from stand_ins import StandIn
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, create_mask
from torch.nn.attention.flex_attention import flex_attention as imported_early
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import attnmux
from attnmux.integrations.flex import _room

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(math|without torch.compile)")]

DOCUMENTS, SLOPES = torch.arange(400) // 70, normal(HEADS).abs() / 8
TABLE = normal(QUERIES + KEYS, HEADS).requires_grad_()
attend = partial(attnmux.flex_attention, enable_gqa=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


def documents(b, h, q, k):
    return (DOCUMENTS[q] == DOCUMENTS[k]) & (q >= k)


def capped_alibi(s, b, h, q, k):
    return 3 * torch.tanh(s / 3) - SLOPES[h] * (q - k).abs()


def by_distance(s, b, h, q, k):
    return s + TABLE[q - k + KEYS, h]


def rectified(s, b, h, q, k):
    return s.relu()


def trained():
    return [tensor.requires_grad_() for tensor in inputs()]


def with_gradients(out, tensors):
    return [out, *torch.autograd.grad(out, tensors, normal(*out.shape))]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "block_size"),
    [(capped_alibi, documents, 128), (None, window, (50, 64)), (by_distance, causal, 128), (capped_alibi, None, None)],
)
def test_it_is_served_with_its_gradients(score_mod, mask_mod, block_size, backend):
    qkv, mask = trained(), mask_mod and blocks_of(mask_mod, BLOCK_SIZE=block_size)
    with attnmux.record() as calls:
        out = whole(attend, backend=backend)(*qkv, score_mod, mask)
    assert calls == {"math": 1}
    expected = formula(*qkv, score_mod, mask_mod and create_mask(mask_mod, *SIZES, "cpu"))
    learnt = [*qkv, TABLE] if score_mod is by_distance else qkv
    torch.testing.assert_close(with_gradients(out, learnt), with_gradients(expected, learnt))


@pytest.mark.parametrize("mask_mod", [None, window])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_large_bias_by_distance_is_served_with_its_gradient(monkeypatch, mask_mod, dynamic):
    monkeypatch.setattr(_room, "_LEAST", 0)
    qkv, mask = trained(), mask_mod and blocks_of(mask_mod)
    with attnmux.record() as calls:
        out = whole(attend, dynamic=dynamic)(*qkv, by_distance, mask)
    assert calls == {"math": 1}
    expected = formula(*qkv, by_distance, mask_mod and create_mask(mask_mod, *SIZES, "cpu"))
    torch.testing.assert_close(with_gradients(out, [*qkv, TABLE]), with_gradients(expected, [*qkv, TABLE]))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_writes_to_the_lists_and_to_captured_tensors_are_seen(backend):
    def mask_mod(b, h, q, k):
        return (q + k) % period[0] == 0

    period = torch.tensor([3])
    mask, compiled = blocks_of(mask_mod), whole(attend, backend=backend)
    compiled(*inputs(), None, mask)
    period.data[0], mask.kv_num_blocks.data[..., 1] = 4, 0
    kept = create_mask(mask_mod, *SIZES, "cpu") & (torch.arange(QUERIES)[:, None] < 128)
    torch.testing.assert_close(compiled(*inputs(), None, mask), formula(*inputs(), None, kept))


def test_one_graph_serves_every_length():
    compiled = whole(attnmux.flex_attention, dynamic=True)
    for length in (260, 384, 399, 200):
        arguments = *(normal(2, 4, length, width) for width in (16, 16, 8)), None
        mask = create_block_mask(documents, None, None, length, length, "cpu")
        with torch.compiler.set_stance("default" if length == 260 else "fail_on_recompile"), attnmux.record() as calls:
            out = compiled(*arguments, mask)
        assert calls == {"math": 1}
        torch.testing.assert_close(out, attnmux.flex_attention(*arguments, mask))


@pytest.mark.parametrize("saves", [False, True])
def test_a_policy_that_saves_torchs_flex_saves_ours(saves):
    def policy(context, op, *args, **kwargs):
        is_saved = saves and op is torch.ops.higher_order.flex_attention
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    def layer(*qkv):
        return attend(*qkv, None, mask).sin()

    mask, qkv, contexts = blocks_of(documents), trained(), partial(create_selective_checkpoint_contexts, policy)
    compiled = whole(lambda *qkv: checkpoint(layer, *qkv, use_reentrant=False, context_fn=contexts))
    with attnmux.record() as calls:
        results = with_gradients(compiled(*qkv), qkv)
    assert calls == {"math": 1 if saves else 2}
    torch.testing.assert_close(results, with_gradients(layer(*qkv), qkv))


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "options", "reason"),
    [
        (rectified, window, None, "score_mod has a relu"),
        (None, window, {"BACKEND": "TRITON"}, "compiled, kernel_options asks for TRITON"),
        (
            lambda s, b, h, q, k: s + TABLE[q + k, h],
            None,
            None,
            "compiled, score_mod would need a float mask that is larger than the query",
        ),
        (None, lambda b, h, q, k: (q + k + h) % 3 == 0, None, "compiled, mask_mod would be evaluated for too many"),
    ],
)
@torch.no_grad()
def test_anything_else_goes_to_torch_and_is_said_to(score_mod, mask_mod, options, reason, monkeypatch):
    monkeypatch.setattr(_room, "_LEAST", 0)
    arguments = *inputs(), score_mod, mask_mod and blocks_of(mask_mod), None, True, False, options
    explanation = attnmux.explain_flex(*arguments, compiled=True)
    assert explanation.backend == "flex" and explanation.refusals["math"][0].startswith(reason)
    compiled = whole(attnmux.flex_attention)
    with attnmux.record() as calls:
        outs = [compiled(*arguments) for _ in range(2)]
    assert calls == {"flex": 2}
    torch.testing.assert_close(
        outs[1], formula(*inputs(), score_mod, mask_mod and create_mask(mask_mod, *SIZES, "cpu"))
    )


def without_gradient(s, b, h, q, k):
    with torch.no_grad():
        term = TABLE[k, h]
    return s + term + TABLE[q + k, h]


def under_autocast(s, b, h, q, k):
    with torch.autocast("cpu"):
        term = (q % 3).double().mul_(k % 2)
    return s + term + TABLE[q + k, h]


@pytest.mark.parametrize("score_mod", [without_gradient, under_autocast])
def test_a_block_inside_a_mod_does_not_outlast_it(score_mod):
    def layer(attend, *qkv):
        return attend(*qkv, score_mod).float() @ torch.eye(8)

    qkv = trained()
    outs = whole(layer)(attend, *qkv), layer(partial(formula, kept=None), *qkv)
    torch.testing.assert_close(*(with_gradients(out, [*qkv, TABLE]) for out in outs))


def test_a_long_mask_of_the_distance_stays_ours():
    qkv = torch.zeros(3, 1, 2, 4096, 64)
    masks = [create_block_mask(mod, 1, 1, 4096, 4096, "cpu") for mod in (causal, lambda b, h, q, k: q // 2 >= k)]
    assert [attnmux.explain_flex(*qkv, None, mask, compiled=True).backend for mask in masks] == ["math", "flex"]


def test_activate_serves_torchs_function_with_torchs_results(serving_everything):
    query, key, value = (tensor.float() for tensor in inputs())
    arguments = query[:1].expand_as(query), key, value, lambda s, *_: s.tanh(), blocks_of(documents)
    keywords = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    expected, compiled = imported_early(*arguments, **keywords), whole(imported_early)
    with attnmux.activate(), attnmux.record() as calls:
        results = [each(*arguments, **keywords) for each in (compiled, whole(torch_flex.flex_attention))]
        with torch.inference_mode(), torch.autocast("cpu"):
            assert compiled(*arguments, **keywords)[0].dtype == torch.bfloat16
    assert calls == {"math": 3}
    with attnmux.record() as later:
        results.append(compiled(*arguments, **keywords))
    assert not later
    torch.testing.assert_close(results, [expected] * 3)
    assert results[0][0].stride() == expected[0].stride()


def test_activate_leaves_what_only_math_would_serve():
    with attnmux.activate(), attnmux.record() as calls:
        out = whole(imported_early)(*inputs(), None, blocks_of(window), enable_gqa=True)
    assert calls == {"flex": 1}
    torch.testing.assert_close(out, formula(*inputs(), None, create_mask(window, *SIZES, "cpu")))


@pytest.mark.parametrize(("architecture", "name", "served"), [("sm_90", "hopper", "hopper"), ("sm_80", "cuda", "flex")])
def test_activate_takes_compiled_calls_only_on_a_gpu_where_ours_are_faster(pretend, architecture, name, served):
    pretend(architecture, StandIn(name))
    with attnmux.activate(), attnmux.record() as calls:
        whole(imported_early)(*inputs(), None, blocks_of(window), enable_gqa=True)
    assert calls == {served: 1}


@pytest.mark.parametrize(("score_mod", "backend"), [(capped_alibi, "math"), (rectified, "flex")])
def test_activate_trains_through_the_output_and_the_lse(score_mod, backend, serving_everything, monkeypatch):
    def layer(*qkv):
        out, aux = imported_early(*qkv, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out * aux.lse[..., None]

    monkeypatch.setattr(torch_flex, "_validate_device", lambda *qkv: None)  # which refuses to train on the CPU
    mask, qkv = blocks_of(documents), trained()
    expected = with_gradients(layer(*qkv), qkv)
    with attnmux.activate(), attnmux.record() as calls:
        torch.testing.assert_close(with_gradients(whole(layer)(*qkv), qkv), expected)
    assert calls == {backend: 1}


def test_an_exported_program_keeps_torchs_operator(serving_everything):
    class Model(torch.nn.Module):
        def forward(self, *qkv):
            return attend(*qkv, None, mask)

    mask = blocks_of(window)
    with attnmux.activate():
        program = torch.export.export(Model(), tuple(inputs()), strict=True).run_decompositions()
    steps = [f"{node.target}{node.args}".lower() for node in program.graph.nodes]
    assert any(step.startswith("flex_attention(") for step in steps) and not any("attnmux" in step for step in steps)


def test_a_torch_without_the_operator_keeps_the_call():
    with hidden("flex_operator"), attnmux.record() as calls:
        out = whole(attend)(*inputs(), capped_alibi)
    assert not calls
    torch.testing.assert_close(out, formula(*inputs(), capped_alibi, None))


def test_a_call_with_no_mods_is_a_plain_one():
    with attnmux.record() as calls:
        out = whole(attend)(*inputs())
    assert calls.total() == 1 and "flex" not in calls
    torch.testing.assert_close(out, formula(*inputs(), None, None))


@pytest.mark.parametrize("is_torchs", [False, True])
def test_a_frame_that_dynamo_gives_up_on_is_an_eager_call(is_torchs):
    mask = blocks_of(documents)
    with attnmux.activate(), attnmux.record() as calls, torch._dynamo.config.patch(recompile_limit=1):
        compiled = torch.compile(torch_flex.flex_attention if is_torchs else attnmux.flex_attention, backend="eager")
        compiled(*inputs(), enable_gqa=True)
        calls.clear()
        out = compiled(*inputs(), capped_alibi, mask, enable_gqa=True)
    assert calls == {"math": 1}
    torch.testing.assert_close(out, formula(*inputs(), capped_alibi, create_mask(documents, *SIZES, "cpu")))


def test_training_on_the_cpu_checks_the_heads():
    with pytest.raises(ValueError, match="heads"):
        torch.compile(attnmux.flex_attention, backend="aot_eager")(*trained(), capped_alibi)


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_transformers_model(serving_everything):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Gemma2Config(vocab_size=50, num_hidden_layers=2, head_dim=16, sliding_window=40, **sizes)
    model, tokens = transformers.Gemma2ForCausalLM(config).eval(), torch.arange(300).view(2, 150) % 49 + 1
    model.set_attn_implementation("eager")
    expected = model(tokens).logits
    model.set_attn_implementation("flex_attention")
    with attnmux.activate(), attnmux.record() as calls:
        torch.testing.assert_close(model(tokens).logits, expected)
    assert calls == {"math": 2}
