"""Packed documents come out as if each ran alone, and no other call is cut at their offsets."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from model_checks import check_model, served
from tiny_models import CONFIGS, LAYERS, LENGTH, WINDOW, build, tokens, use
from transformers_checks import Squares, check, watch_calls

transformers = pytest.importorskip("transformers")
pytest.importorskip("attnmux.integrations.transformers")
any_model = pytest.importorskip("any_model")
CPU = torch.device("cpu")
LENGTHS = [17, 1, 22]
IDS = tokens(CPU)["input_ids"][:1]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
calls = pytest.fixture(watch_calls)


def cu_seq_lens(*offsets, device=CPU):
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": LENGTH, "max_length_k": LENGTH}


def separately(model, **options):
    return torch.cat([model(part, **options)[0] for part in IDS.to(model.device).split(LENGTHS, 1)], 1)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("use_cache", [None, False])
@pytest.mark.parametrize("told_by", ["position_ids", "ids beside ones", "cu_seq_lens", "cu_seq_lens beside a 4-D mask"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_sequences_equal_separate_ones(name, told_by, use_cache, device, calls):
    packing = {"position_ids": POSITIONS.to(device), "use_cache": use_cache}
    if "cu_seq_lens" in told_by:  # rotary scores depend on distances alone, so the ids need not tell
        packing = {"use_cache": use_cache, **cu_seq_lens(0, 17, 18, 40, device=device)}
    if "ones" in told_by:
        packing["attention_mask"] = torch.ones_like(IDS, device=device)
    if "4-D" in told_by:
        packing["attention_mask"] = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).tril()
    if "cu_seq_lens" in told_by and (use_cache is None or "4-D" in told_by):
        packing["position_ids"] = POSITIONS.to(device)
    model = build(name, sliding_window=LENGTH) if "4-D" in told_by else build(name)
    check(model, separately, device, ours=lambda model: model(IDS.to(device), **packing).last_hidden_state)
    assert {call["function"] for call in calls} == {
        "scaled_dot_product_attention" if "4-D" in told_by else "varlen_attention"
    }


@pytest.mark.parametrize("name", ["doge", "gemma4_text", "llama4_text", "qwen2_vl_text", "modernbert", "distilbert"])
def test_position_ids_pack_whatever_the_model_does_with_them_or_its_mask(name):
    model = build(name, implementation="attnmux")
    ours = model(IDS, position_ids=POSITIONS).last_hidden_state
    assert_close(ours, separately(use(model, "eager")))


@pytest.mark.parametrize("told", [{}, cu_seq_lens(0, 17, 18, 40)], ids=["position_ids", "cu_seq_lens"])
def test_packing_holds_in_layers_that_keep_only_the_last_queries(told):
    model = build("gemma4_text", generates=True, implementation="attnmux")
    expected = separately(use(model, "eager"))[:, -30:]
    ids = torch.arange(LENGTH)[None] if told else POSITIONS
    with Squares(LENGTH) as squares:
        assert_close(use(model, "attnmux")(IDS, position_ids=ids, logits_to_keep=30, **told).logits, expected)
    assert told or squares.ops == []


def test_a_sparse_model_chooses_keys_inside_each_document():
    eager, ours = (
        any_model.build_random("deepseek_v32", {"narrow", "no groups"}),
        any_model.build("deepseek_v32", {"narrow", "no groups"}, "attnmux"),
    )
    ours.load_state_dict(eager.state_dict())
    assert eager.config.index_topk < max(LENGTHS)
    assert_close(ours(IDS, position_ids=POSITIONS)[0], separately(eager))
    if "indexed_attention" in eager.config.layer_types:
        with pytest.raises(NotImplementedError, match="only in a single row"):
            ours(IDS.expand(2, -1), position_ids=POSITIONS)


def test_packing_into_a_static_cache():
    model = build("llama").requires_grad_(False)
    expected, cache = separately(model), transformers.StaticCache(config=model.config, max_cache_len=64)
    for _ in range(2):  # the second time, the cache's length is a tensor
        assert_close(use(model, "attnmux")(IDS, position_ids=POSITIONS, past_key_values=cache)[0], expected)
        cache.reset()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["llama", "llama4_text"])
def test_packed_rows_with_padding(name, side):
    model, pads = build(name), (5, 0) if side == "left" else (0, 5)
    expected = separately(model)
    ids, mask, positions = (torch.nn.functional.pad(each, pads) for each in (IDS, torch.ones_like(IDS), POSITIONS))
    assert_close(use(model, "attnmux")(ids, mask, positions)[0][mask.bool()], expected[0])


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss", "modernbert"])
def test_packing_beside_any_padding_equals_the_whole_mask(name, device):
    """At padding too, which lies before, after and inside documents, and fills one."""
    ids, real = tokens(device).values()
    real[0, 33:] = real[1, 9:12] = real[1, 17:34] = 0
    index = torch.arange(LENGTH, device=device)
    distance, same = index[:, None] - index, index[:, None] // 17 == index // 17
    offsets = [row * LENGTH + start for row in range(3) for start in (0, 17, 34)]

    def with_whole_masks(model):
        causal = name != "modernbert"
        full = same & real.bool()[:, None, None] & ((distance >= 0) | (not causal))
        near = full & (distance < WINDOW if causal else distance.abs() <= WINDOW // 2)
        full, near = (torch.where(each, 0, torch.finfo(model.dtype).min).to(model.dtype) for each in (full, near))
        masks = {"llama": full, "mistral": near}.get(name, {"full_attention": full, "sliding_attention": near})
        return model(ids, masks).last_hidden_state

    told = cu_seq_lens(*offsets, device=device)
    check(build(name), with_whole_masks, device, ours=lambda model: model(ids, real, **told).last_hidden_state)


@pytest.mark.gpu
def test_packing_beside_padding_in_float32_does_not_fall_to_math():
    model, inputs = build("llama", implementation="attnmux"), tokens(CPU) | {"position_ids": POSITIONS}
    expected = model(**inputs)[0]
    with served(LAYERS, "cuda"):
        ours = model.cuda()(**{name: each.cuda() for name, each in inputs.items()})[0]
    assert_close(ours.cpu(), expected)


@pytest.mark.parametrize("padded", [False, True])
def test_packing_beside_a_sink_for_each_row(padded):
    query, key, value = torch.randn(3, 1, 2, LENGTH, 8, generator=torch.Generator().manual_seed(0))
    real, sinks = torch.arange(LENGTH)[None] % 7 >= padded, query[..., :1]
    config = build("llama", implementation="attnmux").config
    mask = transformers.masking_utils.create_causal_mask(config, query[:, 0], real, None, POSITIONS)
    with Squares(LENGTH) as squares:
        out, _ = transformers.AttentionInterface()["attnmux"](None, query, key, value, mask, scaling=1.0, sinks=sinks)
    expected = torch.cat((query @ key.mT + mask, sinks), -1).softmax(-1)[..., :-1] @ value
    assert_close(out, expected.transpose(1, 2))
    assert squares.ops == [] and mask[0, 0, 20, 10] < 0


def test_packing_beside_padding_into_a_static_cache():
    model = build("llama").requires_grad_(False)
    expected, cache = separately(model), transformers.StaticCache(config=model.config, max_cache_len=64)
    ids, mask, positions = (torch.nn.functional.pad(each, (5, 0)) for each in (IDS, torch.ones_like(IDS), POSITIONS))
    assert_close(use(model, "attnmux")(ids, mask, positions, past_key_values=cache)[0][:, 5:], expected)


def test_each_row_has_its_own_documents():
    model, positions = build("llama"), torch.stack([torch.arange(LENGTH) % size for size in (7, 40, 25)])
    inputs = {"input_ids": tokens(CPU)["input_ids"], "position_ids": positions}
    expected = model(**inputs, use_cache=False)[0]
    assert_close(use(model, "attnmux")(**inputs)[0], expected)


def with_holes():
    mask = tokens(CPU)["attention_mask"]
    mask[:, 28:31] = 0
    return mask


@pytest.mark.parametrize(
    ("name", "mask", "positions"),
    [
        ("llama", tokens(CPU)["attention_mask"], lambda mask: (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)),
        ("llama", with_holes(), lambda mask: (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)),
        ("llama", None, lambda _: torch.arange(LENGTH)[None] * 3),
        ("llama", torch.zeros(3, 1, LENGTH, LENGTH), lambda _: POSITIONS),
        ("qwen2_vl_text", None, lambda _: torch.stack([POSITIONS // 4, POSITIONS, POSITIONS % 4]).expand(3, 3, -1)),
    ],
    ids=["left padding", "holes", "gaps", "the caller's mask", "M-RoPE"],
)
def test_position_ids_that_are_not_packing(name, mask, positions):
    inputs = {"input_ids": tokens(CPU)["input_ids"], "attention_mask": mask, "position_ids": positions(mask)}
    model = build(name, implementation="attnmux")
    assert_close(model(**inputs)[0], use(model, "eager")(**inputs)[0])


def test_position_ids_after_cached_tokens_are_not_packing():
    def two_steps(model):
        cache = transformers.DynamicCache(config=model.config)
        model(IDS[:, :10], past_key_values=cache)
        return model(IDS[:, 10:], position_ids=POSITIONS[:, 10:], past_key_values=cache)[0]

    model = build("llama", implementation="attnmux")
    assert_close(two_steps(model), two_steps(use(model, "eager")))


@pytest.mark.parametrize("side", ["left", "right"])
def test_offsets_may_count_only_the_real_tokens(side):
    model, (ids, mask) = build("llama"), tokens(CPU, side).values()
    lengths = [17, 23, 35, 4, 13]
    expected = torch.cat([model(part[None])[0][0] for part in ids[mask.bool()].split(lengths)])
    model.set_attn_implementation("attnmux")
    ours = model(ids, mask, **cu_seq_lens(0, 17, 40, 75, 79, 92))[0]
    assert_close(ours[mask.bool()], expected)


def test_the_offsets_of_one_document_may_stay_as_it_grows():
    model = build("llama", generates=True)
    expected = model.generate(IDS, max_new_tokens=3)
    assert torch.equal(use(model, "attnmux").generate(IDS, max_new_tokens=3, **cu_seq_lens(0, LENGTH)), expected)


def test_a_mask_serves_again_beside_refilled_position_ids():
    model, positions = build("llama", implementation="attnmux"), torch.arange(LENGTH)[None] % 5
    mask = transformers.masking_utils.create_causal_mask(model.config, torch.empty(1, LENGTH, 1), None, None)
    model(IDS, mask, positions)
    assert_close(model(IDS, mask, positions.copy_(POSITIONS))[0], separately(use(model, "eager")))


def test_offsets_may_be_refilled_before_a_checkpoint_recomputes():
    """Doge makes a mask of its own, so the offsets are read in each layer."""

    def refilling(model):
        told = cu_seq_lens(0, 17, 18, 40)
        output = use(model, "attnmux")(IDS, use_cache=False, **told)[0]
        told["cu_seq_lens_q"][1] = 3
        return output

    model = build("doge", implementation="attnmux").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    check_model(model, lambda model: separately(use(model, "eager"), use_cache=False), refilling, CPU)


def test_copies_of_a_model_pack_in_several_threads():
    """DistilBERT's packing depends on the hooks."""
    model = build("distilbert")
    expected = separately(model)
    model.set_attn_implementation("attnmux")
    models = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with ThreadPoolExecutor(3) as pool:
        for ours in pool.map(lambda each: each(IDS, position_ids=POSITIONS)[0], models * 3):
            assert_close(ours, expected)


@pytest.mark.parametrize("lengths", [(4, 5), (4, 6)], ids=["fewer tokens than patches", "as many"])
def test_the_offsets_of_the_text_leave_a_vision_tower_whole(lengths):
    vision = CONFIGS["vit"] | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=CONFIGS["llama"] | {"model_type": "llama"}, image_token_index=2
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    pixels, ids = torch.randn(2, 3, 8, 8), torch.tensor([[2] * 8 + [7, 9]])[:, : sum(lengths)]
    expected = torch.cat(
        [model(part, image[None])[0] for part, image in zip(ids.split(lengths, 1), pixels, strict=True)], 1
    )
    model.set_attn_implementation("attnmux")
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    assert_close(model(ids, pixels, position_ids=positions, **cu_seq_lens(0, 4, sum(lengths)))[0], expected)


@pytest.mark.parametrize("told", [{}, cu_seq_lens(0, 17, 18, 40)], ids=["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_cross_attention_over_as_many_keys_stays_whole(name, told):
    model = build(name, implementation="attnmux", add_cross_attention=True, is_decoder=True)
    encoded = {"encoder_hidden_states": torch.randn(1, LENGTH, 128, generator=torch.Generator().manual_seed(0))}
    ours = model(IDS, position_ids=POSITIONS, **told, **encoded)[0]
    assert_close(ours, separately(use(model, "eager"), **encoded))


def test_offsets_pack_the_decoder_of_an_encoder_decoder():
    model, told = build("t5"), cu_seq_lens(0, 17, 18, 40)
    encoded = model.encoder(IDS.flip(1))
    expected = torch.cat(
        [model(encoder_outputs=encoded, decoder_input_ids=part)[0] for part in IDS.split(LENGTHS, 1)], 1
    )
    assert_close(use(model, "attnmux")(encoder_outputs=encoded, decoder_input_ids=IDS, **told)[0], expected)
    with pytest.raises(ValueError, match=r"encoder or of its decoder.*encoder_outputs"):
        model(IDS.flip(1), decoder_input_ids=IDS, **told)


def test_offsets_pack_an_encoder_that_is_a_model_of_its_own():
    torch.manual_seed(0)
    model = transformers.T5EncoderModel(transformers.T5Config(**CONFIGS["t5"], attn_implementation="attnmux")).eval()
    assert_close(model(IDS, **cu_seq_lens(0, 17, 18, 40))[0], separately(use(model, "eager")))


def test_tokens_after_the_last_offset_are_one_more_document(calls):
    model = build("llama")
    expected = separately(model)
    assert_close(use(model, "attnmux")(IDS, **cu_seq_lens(0, 17, 18))[0], expected)
    assert len(calls) == LAYERS


@pytest.mark.parametrize("offsets", [(0, 17, 41), (0, 18, 17, 40), (1, 17, 40)])
def test_bad_offsets_are_named(offsets):
    with pytest.raises(ValueError, match="cu_seq_lens_q must rise from 0 to at most the 40 queries"):
        build("llama", implementation="attnmux")(IDS, **cu_seq_lens(*offsets))


@pytest.mark.parametrize("told", [{"position_ids": POSITIONS}, cu_seq_lens(0, 17, 18, 40)], ids=["ids", "cu_seq_lens"])
def test_a_stack_that_hides_packing_from_its_attention_says_so(told):
    config = transformers.SiglipTextConfig(**CONFIGS["bert"], attn_implementation="attnmux")
    with pytest.raises(NotImplementedError, match=r"hides the packing.*padded batch"):
        transformers.SiglipTextModel(config)(IDS, **told)
