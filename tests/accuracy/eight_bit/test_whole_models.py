"""What `math`'s 8-bit arithmetic does to real models, in bf16. With `-s`, this prints the documented figures."""

from pydoc_data.topics import topics

import pytest
import torch

import attnmux
from attnmux._accuracy import Formula, reference
from tests.accuracy import real_activations
from tests.accuracy.eight_bit.test_precision import IN_8_BITS, LEAST_COSINE, cosine

pytestmark = pytest.mark.exhaustive


def load(kind, name, cosines):
    """The model, whose layers run in 8 bits and add their likeness to float64 to `cosines`."""
    import transformers

    def attention(module, query, key, value, attention_mask, **_):
        out = attnmux.scaled_dot_product_attention(
            query, key, value, is_causal=module.is_causal, enable_gqa=True, **IN_8_BITS
        )
        cosines.append(cosine(out, reference(Formula(query, key, value, is_causal=module.is_causal))["out"]))
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("8bit", attention)
    return getattr(transformers, kind).from_pretrained(name, attn_implementation="8bit", dtype=torch.bfloat16)


@torch.no_grad()
def test_smollm2():
    from transformers import AutoTokenizer

    cosines, text = [], " ".join(topics["types"].split())
    tokens = AutoTokenizer.from_pretrained(real_activations.MODEL)(text, return_tensors="pt").input_ids[:, :2048]
    model = load("AutoModelForCausalLM", real_activations.MODEL, cosines)
    quantised = model(tokens, labels=tokens, use_cache=False).loss.exp()
    model.set_attn_implementation("sdpa")
    usual = model(tokens, labels=tokens, use_cache=False).loss.exp()
    print(f"least cosine {min(cosines):.5f}; perplexity {usual:.3f}, and {quantised:.3f} in 8 bits")
    assert len(cosines) == 30 and min(cosines) >= LEAST_COSINE
    assert usual < 30 and abs(quantised / usual - 1) < 0.01


@torch.no_grad()
def test_vit():
    from matplotlib import cbook, image

    cosines, photograph = [], torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    pixels = torch.nn.functional.interpolate(photograph.permute(2, 0, 1)[None] / 127.5 - 1, 224, mode="area")
    load("AutoModelForImageClassification", "google/vit-base-patch16-224", cosines)(pixels)
    print(f"least cosine {min(cosines):.5f}")
    assert len(cosines) == 12 and min(cosines) >= LEAST_COSINE
