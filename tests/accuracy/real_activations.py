"""The attention inputs and output gradients of a real language model on real text, cached under build/.

Run this file to fill the cache for a machine that is offline.
"""

import os
from pathlib import Path
from pydoc_data.topics import topics

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(__file__).resolve().parents[2] / "build" / "smollm2-activations.pt"
TOKENS = 500
LAYERS = [0, *range(1, 30, 2)]  # 16 of the 30 fit in 25 MB


def load():
    """For each of LAYERS, the bf16 (1, H, TOKENS, 64) query, key, value and grad_out."""
    if not CACHE.exists():
        captured = capture()
        CACHE.parent.mkdir(exist_ok=True)
        partial = CACHE.with_suffix(f".{os.getpid()}")  # parallel workers must never see half a file
        torch.save(captured, partial)
        partial.replace(CACHE)
    return torch.load(CACHE, weights_only=True)


def capture():
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    seen = {}

    def attention(module, query, key, value, attention_mask, **_):
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        seen[module.layer_idx] = (query, key, value, out)
        return out.transpose(1, 2), None

    AttentionInterface.register("capture", attention)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="capture").float()
    # The opening of the "Objects, values and types" chapter of Python's own manual.
    text = " ".join(topics["objects"].split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS]
    loss = model(tokens, labels=tokens, use_cache=False).loss
    if not loss < 4:
        raise RuntimeError(f"the model's loss is {loss:.2f}, so it is not reading the text as it should")
    gradients = torch.autograd.grad(loss, [seen[layer][-1] for layer in LAYERS])
    return {
        layer: {
            name: tensor.detach().bfloat16()
            for name, tensor in zip(("query", "key", "value", "grad_out"), (*seen[layer][:3], gradient), strict=True)
        }
        for layer, gradient in zip(LAYERS, gradients, strict=True)
    }


if __name__ == "__main__":
    print(f"{len(load())} layers in {CACHE}")
