"""Graphs and transforms, which cannot look at position ids or a mask, give what a plain call gives."""

import io

import pytest
import torch
from tiny_models import CONFIGS, LENGTH, build, tokens, use
from transformers_checks import Squares, watch_calls

transformers = pytest.importorskip("transformers")
pytest.importorskip("attnmux.integrations.transformers")
any_model = pytest.importorskip("any_model")
IDS, MASK = tokens("cpu").values()
MASK[:, 28:31] = 0
COUNTED = (MASK.cumsum(1) - 1).clamp_min(0)
PACKED = COUNTED % 11
EMBEDDINGS = torch.randn(3, LENGTH, 128, generator=torch.Generator().manual_seed(0))


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", fullgraph=True)


@pytest.fixture
def captured(monkeypatch):
    """Runs a function as the capture of a CUDA graph does: as much is hidden as from Dynamo, in far less time."""

    def run(function, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr("transformers.utils.import_utils.is_cuda_stream_capturing", lambda: True)
            return function(*args, **kwargs)

    return run


def in_chunks(model, mask, positions, cache):
    outputs = []
    for end in (20, 40):
        inputs = {"input_ids": IDS[:, end - 20 : end], "position_ids": positions[:, end - 20 : end]}
        outputs.append(model(**inputs, attention_mask=None if mask is None else mask[:, :end], past_key_values=cache))
    return torch.cat([each[0] for each in outputs], 1)


def static_cache(model):
    """One that has been used, so that its length is a tensor."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=48)
    model(IDS[:, :2], past_key_values=cache)
    cache.reset()
    return cache


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "modernbert", "distilbert"])
def test_position_ids_beside_padding(name, captured):
    model = build(name, implementation="attnmux")
    for positions in (COUNTED, PACKED):
        inputs = {"input_ids": IDS, "attention_mask": MASK, "position_ids": positions}
        with Squares(LENGTH) as squares:
            ours = captured(model, **inputs)[0]
        assert_close(ours, model(**inputs)[0])
        assert squares.ops == []


def test_the_positions_that_a_model_counts_are_not_taken_for_packing(captured, monkeypatch):
    model, calls = build("llama", implementation="attnmux"), watch_calls(monkeypatch)
    captured(model, IDS, MASK)
    assert {call["attn_mask"].shape for call in calls} == {(3, 1, 1, LENGTH)}
    with pytest.raises(IndexError):
        captured(model, IDS + 1000, MASK)
    assert_close(captured(model.forward, IDS, MASK, PACKED)[0], model(IDS, MASK, PACKED)[0])


@torch.no_grad()
@pytest.mark.parametrize("mask", [None, MASK], ids=["no mask", "padded"])
@pytest.mark.parametrize("name", ["gemma2", "llama4_text", "doge"])
def test_position_ids_pack_a_static_cache_only_while_it_is_empty(name, mask, captured):
    model = build(name, implementation="attnmux")
    expected = in_chunks(model, mask, PACKED, transformers.DynamicCache(config=model.config))
    real = MASK.bool() | (mask is None)  # padding with no key weighs a static cache's empty slots too
    assert_close(captured(in_chunks, model, mask, PACKED, static_cache(model))[real], expected[real])


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "llama4_text"])
def test_one_graph_serves_packed_and_unpacked_rows_beside_padding(name):
    model = build(name, implementation="attnmux", num_hidden_layers=1)
    graph = compiled(model)
    assert_close(graph(IDS, MASK, PACKED)[0], model(IDS, MASK, PACKED)[0])
    assert_close(graph(IDS, MASK, COUNTED)[0], use(model, "eager")(IDS, MASK, COUNTED)[0])


@torch.no_grad()
def test_packing_reaches_layers_that_were_compiled_apart_from_their_model():
    model, offsets = build("llama", implementation="attnmux", use_cache=False), torch.tensor([0, 17, 40])
    told = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    expected = model(IDS[:1], **told)[0]
    for layer in model.layers:
        layer.forward = compiled(layer.forward)
    for _ in range(2):  # the second call traces nothing
        assert_close(model(IDS[:1], **told)[0], expected)


@pytest.mark.parametrize(
    ("kind", "refusal"),
    [("siglip_text_model", "hides the packing"), ("videoprism_text_model", "another number of tokens")],
)
def test_a_model_that_cannot_pack_refuses_only_packed_rows(kind, refusal, captured):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS["bert"])
    model = any_model.model_class(kind)._from_config(config, attn_implementation="attnmux").eval()
    with pytest.raises(RuntimeError, match=refusal):
        captured(model, IDS, MASK, position_ids=PACKED)
    ours = captured(model, IDS, MASK, position_ids=COUNTED)[0]
    assert_close(ours, use(model, "eager")(IDS, MASK, position_ids=COUNTED)[0])


@pytest.mark.parametrize("rows", [1, 3])
def test_a_sparse_model_goes_on_from_the_cache_that_a_graph_left(rows, captured):
    model, positions = any_model.build_random("deepseek_v32", {"narrow", "no groups"}), torch.arange(30)[None]

    def two_steps(first):
        cache = first(model, IDS[:rows, :30], position_ids=positions).past_key_values
        return model(IDS[:rows, 30:], past_key_values=cache)[0]

    expected = two_steps(torch.nn.Module.__call__)
    model.set_attn_implementation("attnmux")
    assert_close(two_steps(captured), expected)


def per_sample_gradients(model):
    def loss(embeddings, mask, positions):
        return model(inputs_embeds=embeddings[None], attention_mask=mask[None], position_ids=positions[None])[0].std()

    return torch.vmap(torch.func.grad(loss))(EMBEDDINGS, MASK, COUNTED) * 1e3


def tangent(model):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(EMBEDDINGS, EMBEDDINGS.flip(1) / 10)
        return torch.autograd.forward_ad.unpack_dual(model(inputs_embeds=dual, attention_mask=MASK)[0]).tangent


def second_derivative(model):
    leaf = EMBEDDINGS.clone().requires_grad_()
    (first,) = torch.autograd.grad(
        model(inputs_embeds=leaf, attention_mask=MASK)[0][..., 0].sum(), leaf, create_graph=True
    )
    return torch.autograd.grad(first.square().sum() / 100, leaf)[0]


@pytest.mark.parametrize("derive", [per_sample_gradients, tangent, second_derivative])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_derivatives_of_a_left_padded_batch(name, derive):
    model = build(name)
    expected = derive(model)
    assert_close(derive(use(model, "attnmux")), expected)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_traces_and_saves_a_padded_model():
    model, file = build("bert"), io.BytesIO()
    inputs = IDS[:2, :30], MASK[:2, :30]
    expected = model(*inputs)[0]
    torch.jit.save(torch.jit.trace(use(model, "attnmux"), (IDS, MASK), strict=False), file)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(*inputs)["last_hidden_state"], expected)
