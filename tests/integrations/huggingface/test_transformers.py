"""`attn_implementation="attnmux"` against transformers' eager attention, on tiny random models."""

from types import SimpleNamespace

import pytest
import torch
from model_checks import model_dtype, served
from tiny_models import CONFIGS, LAYERS, LENGTH, WINDOW, build, hidden_states, tokens, use
from transformers_checks import check, watch_calls

transformers = pytest.importorskip("transformers")
pytest.importorskip("attnmux.integrations.transformers")
CPU = torch.device("cpu")
calls = pytest.fixture(watch_calls)


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "gpt2", "bert", "modernbert"])
def test_output_and_gradients(name, padding, device):
    check(build(name), lambda model: hidden_states(model, tokens(device, padding)), device)


@pytest.mark.parametrize("padding", [None, "right"])
def test_t5_with_its_position_bias(padding, device):
    inputs = tokens(device, padding)
    inputs |= {f"decoder_{name}": tensor[:, :24] for name, tensor in inputs.items()}
    check(build("t5"), lambda model: hidden_states(model, inputs), device, 3 * LAYERS)


def test_vit(device):
    pixels = torch.randn(2, 3, 48, 48, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    check(build("vit"), lambda model: model(pixels.to(model.dtype)).last_hidden_state, device)


def test_padding_and_windows_arrive_as_a_band_and_keys_are_not_repeated(calls):
    hidden_states(use(build("gemma2"), "attnmux"), tokens(CPU))
    assert [call["window"] for call in calls] == [(WINDOW - 1, 0), (None, 0)]
    for call in calls:
        assert call["attn_mask"].shape == (3, 1, 1, LENGTH)
        assert (call["query"].shape[1], call["key"].shape[1], call["softcap"]) == (4, 2, 1.0)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_decoding_in_steps_equals_one_pass(name, cache, padding, device):
    inputs = tokens(device, padding)
    ids, mask = inputs.values()

    def in_steps(model):
        kind = transformers.DynamicCache if cache == "dynamic" else transformers.StaticCache
        past = kind(config=model.config, **({} if cache == "dynamic" else {"max_cache_len": 64}))
        with torch.no_grad():
            steps = [
                model(ids[:, begin:end], attention_mask=mask[:, :end], past_key_values=past).last_hidden_state
                for begin, end in ((0, 30), (30, 31), (31, 39), (39, 40))
            ]
        return torch.cat(steps, 1) * mask[..., None]

    model = build(name).requires_grad_(False)
    check(model, lambda model: hidden_states(model, inputs), device, 4 * LAYERS, in_steps)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    model = build("mistral", generates=True)
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    expected = model.generate(**tokens(CPU), **options)
    with served(5 * LAYERS), torch.inference_mode():
        assert torch.equal(use(model, "attnmux").generate(**tokens(CPU), **options), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma2", {"num_beams": 2, "cache_implementation": "static"}),
        ("gemma2", {"prefill_chunk_size": 13, "cache_implementation": "static"}),
        ("llama4_text", {"num_beams": 2}),
        ("llama4_text", {"prefill_chunk_size": 13}),
    ],
)
def test_ways_to_generate(name, options):
    model, inputs = build(name, generates=True), tokens(CPU)
    inputs["attention_mask"][:, 28:31] = 0
    options = options | {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options, disable_compile=True).logits
    ours = use(model, "attnmux").generate(**inputs, **options, disable_compile=True).logits
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def test_a_custom_mask_is_the_whole_truth(device):
    keep = (torch.rand(3, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) < 0.5).to(device)

    def run(model):
        mask = torch.where(keep, 0, -torch.inf).to(model.dtype)
        return model(tokens(device)["input_ids"], attention_mask=mask).last_hidden_state

    check(build("mistral"), run, device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_was_changed_in_place_is_read_again(mode):
    model, inputs = build("llama"), tokens(CPU)
    results = []
    for implementation in ("eager", "attnmux"):
        with mode(), served(LAYERS * (implementation == "attnmux")):
            config = use(model, implementation).config
            mask = transformers.masking_utils.create_causal_mask(
                config, torch.empty(3, LENGTH, 1), inputs["attention_mask"], None
            )
            mask[..., 30] = 0
            results.append(model(inputs["input_ids"], attention_mask=mask).last_hidden_state)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


def test_dropout_follows_the_seed_and_survives_checkpointing(device):
    model = use(build("bert", attention_probs_dropout_prob=0.5, hidden_dropout_prob=0.0), "attnmux")
    model.to(device, model_dtype(device)).train()

    def gradient(seed, count):
        torch.manual_seed(seed)
        with served(count, device):
            loss = hidden_states(model, tokens(device, "right"))[..., 0].sum()
            return torch.autograd.grad(loss, model.encoder.layer[0].attention.self.value.weight)[0].float()

    first, other = gradient(0, LAYERS), gradient(1, LAYERS)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert (gradient(0, 2 * LAYERS) - first).norm() < (other - first).norm() / 10


def test_packed_dropout_survives_a_checkpoint_that_detaches_the_mask():
    model = use(build("gpt2", attn_pdrop=0.5), "attnmux").train()

    def gradient():
        torch.manual_seed(0)
        model.zero_grad()
        hidden = model(tokens(CPU)["input_ids"], position_ids=torch.arange(LENGTH)[None] % 16, use_cache=False)[0]
        hidden[..., 0].sum().backward()
        return model.h[0].attn.c_attn.weight.grad

    expected = gradient()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with served(2 * LAYERS):
        torch.testing.assert_close(gradient(), expected)


def test_compiles_whole():
    def compiled(model):
        return torch.compile(hidden_states, backend="aot_eager", fullgraph=True)(model, tokens(CPU))

    check(build("gemma2"), lambda model: hidden_states(model, tokens(CPU)), CPU, ours=compiled)


@pytest.mark.parametrize("name", ["bloom", "gpt_neo"])
def test_a_model_with_its_own_attention_warns_and_stays_right(name):
    """GPT-Neo looks its attention up in a table of its own."""
    expected = hidden_states(build(name), tokens(CPU))
    with pytest.warns(UserWarning, match=f"modeling_{name} does not use transformers' attention interface.*activate"):
        model = build(name, implementation="attnmux")
    with served(0):
        assert torch.equal(hidden_states(model, tokens(CPU)), expected)


def test_a_model_that_selects_blocks_of_keys_warns_and_runs_under_sdpa():
    sparse = {"index_n_heads": 2, "index_head_dim": 64, "index_block_size": 4, "index_topk_blocks": 2}
    sparse |= {"sparse_attention_config": {"sparse_attention_freq": [0, 1]}, "moe_layer_freq": [0, 0]}

    def run(implementation):
        torch.manual_seed(0)
        config = transformers.MiniMaxM3VLTextConfig(**CONFIGS["llama"], **sparse, dense_intermediate_size=64)
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()
        return hidden_states(model, tokens(CPU, "right"))

    with pytest.warns(UserWarning, match="sparse blocks.*under 'sdpa'"):
        ours = run("attnmux")
    torch.testing.assert_close(ours, run("eager"), rtol=0, atol=1e-4)


def test_the_name_is_accepted_at_load(tmp_path):
    build("llama").save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="attnmux")
    with served(LAYERS):
        model(**tokens(CPU))
    model.set_attn_implementation("eager")
    with served(0):
        model(**tokens(CPU))


def test_direct_calls_without_a_mask():
    function, module = transformers.AttentionInterface()["attnmux"], SimpleNamespace(is_causal=True)
    query, key, value = torch.randn(3, 1, 2, 12, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sinks = query[..., :1] * 2
    distance = torch.arange(12)[:, None] - torch.arange(12)
    scores = (query @ key.mT).masked_fill((distance < 0) | (distance >= 4), -torch.inf)
    expected = torch.cat((scores, sinks), -1).softmax(-1)[..., :-1] @ value
    options = {"scaling": 1.0, "sliding_window": 4, "unknown": 3}
    for rows in (slice(None), slice(-1, None)):
        out, weights = function(module, query[:, :, rows], key, value, None, sinks=sinks[:, :, rows], **options)
        assert weights is None
        torch.testing.assert_close(out, expected[:, :, rows].transpose(1, 2))
    with pytest.raises(ValueError, match="3 queries stand among 12 keys; pass an attention_mask"):
        function(module, query[:, :, :3], key, value, None)
    with pytest.raises(NotImplementedError, match=r"sparse `block_indices`.*'sdpa'"):
        function(module, query, key, value, None, block_indices=distance)


def test_every_mask_of_the_configurations_has_a_known_structure(calls):
    """A release that builds its masks another way still gives right results, but by the slow road."""
    for name in ("llama", "bert", "modernbert"):
        hidden_states(use(build(name), "attnmux"), tokens(CPU, "right"))
    assert {call["attn_mask"].shape for call in calls} == {(3, 1, 1, LENGTH)}
