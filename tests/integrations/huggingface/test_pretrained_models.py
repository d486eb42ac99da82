"""Pretrained models give the results of their eager attention. The first run downloads about 1 GB."""

import os

import pytest
import torch
from model_checks import served
from tiny_models import use

import attnmux

transformers = pytest.importorskip("transformers")
pytest.importorskip("attnmux.integrations.transformers")

SENTENCES = ["The capital of France is", "Attention lets every token of a sentence look at the other tokens, and"]


def load(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} could not be loaded: {error}")


def load_model(kind, name):
    return load(kind, name, attn_implementation="attnmux", dtype=torch.float32).requires_grad_(False)


def assert_within_rounding(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=0, atol=2e-5 * eager.abs().max().item())


def check_generation(model, inputs, steps, calls):
    options = {"max_new_tokens": steps, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with served(calls):
        ours = model.generate(**inputs, **options)
    with served(0):
        eager = use(model, "eager").generate(**inputs, **options)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_within_rounding(torch.stack(ours.logits), torch.stack(eager.logits))
    return ours.sequences


def test_smollm2_generates_from_a_left_padded_batch():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = load(transformers.AutoTokenizer, name, padding_side="left")
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    assert not inputs.attention_mask[0, 0]
    sequences = check_generation(load_model(transformers.AutoModelForCausalLM, name), inputs, 4, 4 * 30)
    assert "Paris" in tokenizer.decode(sequences[0])


def test_smollm2_batches_continuously():
    """The chats share their system prompt, and each is longer than a batch."""
    pytest.importorskip("psutil")
    from continuous_checks import check_greedy, generate, generate_batch

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = load(transformers.AutoTokenizer, name), load_model(transformers.AutoModelForCausalLM, name)
    chats = [[{"role": "user", "content": each}] for each in SENTENCES]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with attnmux.record() as calls:
        results = generate_batch(model, prompts, 4, num_blocks=32)
    assert calls.total() >= 30 * (4 + 1)
    check_greedy(model, prompts, results)
    assert [result.generated_tokens for result in results] == [generate(model, each, 4) for each in prompts]


def test_t5_translates_a_padded_batch():
    name = "google-t5/t5-small"
    tokenizer = load(transformers.AutoTokenizer, name)
    inputs = tokenizer(
        [f"translate English to German: {each}" for each in SENTENCES], padding=True, return_tensors="pt"
    )
    sequences = check_generation(load_model(transformers.AutoModelForSeq2SeqLM, name), inputs, 4, 6 + 4 * 12)
    assert "Hauptstadt" in tokenizer.decode(sequences[0])


def test_bert_encodes_a_padded_batch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = load(transformers.AutoTokenizer, name)(SENTENCES, padding=True, return_tensors="pt")
    model = load_model(transformers.BertModel, name)
    with served(6):
        ours = model(**inputs).last_hidden_state
    assert_within_rounding(ours, use(model, "eager")(**inputs).last_hidden_state)


def test_vit_classifies_an_image():
    model = load_model(transformers.ViTForImageClassification, "google/vit-base-patch16-224")
    waves = torch.linspace(0, 12, 224)
    pixels = torch.stack([torch.outer((waves * turns).sin(), waves.cos()) for turns in (1, 2, 3)])[None]
    with served(12):
        ours = model(pixels).logits
    assert_within_rounding(ours, use(model, "eager")(pixels).logits)
