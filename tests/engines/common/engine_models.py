"""Tiny random models, prompts for them, and what transformers makes of those."""

import torch
import transformers

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 96
# Large weights and no tying, or each model would repeat its last token whatever attention gave it.
_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 64, "initializer_range": 0.2, "tie_word_embeddings": False}
_LAYERS = {**_SMALL, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_LAYERS, "num_key_value_heads": 2, "head_dim": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_GROUPED),
    "one-kv-head": lambda: transformers.LlamaConfig(**_GROUPED | {"num_key_value_heads": 1}),
    "gemma-2": lambda: transformers.Gemma2Config(
        **_GROUPED | {"tie_word_embeddings": True, "initializer_range": 0.15},
        sliding_window=20,
        attn_logit_softcapping=2.0,
        query_pre_attn_scalar=8,
        hidden_act="gelu_pytorch_tanh",  # which SGLang reads
    ),
    "gemma-4": lambda: transformers.Gemma4TextConfig(
        **_GROUPED | {"num_hidden_layers": 4},
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        sliding_window=20,
        global_head_dim=32,
        hidden_size_per_layer_input=0,
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **_GROUPED | {"head_dim": 64}, sliding_window=20, num_local_experts=2, num_experts_per_tok=2
    ),
    "deepseek": lambda: transformers.DeepseekV3Config(
        **_LAYERS,
        num_key_value_heads=4,
        first_k_dense_replace=2,
        q_lora_rank=32,
        n_routed_experts=8,
        num_mtp_layers=0,
        moe_layer_freq=1,  # which SGLang reads
        max_position_embeddings=512,
        rope_parameters=_YARN.copy(),
    ),
    "bloom": lambda: transformers.BloomConfig(**_SMALL | {"tie_word_embeddings": True}, n_layer=2, n_head=4),
}


def make_model(name, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), attn_implementation="eager").eval()
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("sinks"):
            torch.nn.init.normal_(parameter, 3.0)
    if name == "gemma-2":  # these two must be tied, so the last norm's signs part the input from the output
        torch.nn.init.normal_(model.model.norm.weight, -1.0)
    if name == "bloom":
        torch.nn.init.normal_(model.transformer.ln_f.weight)
        for block in model.transformer.h:
            block.mlp.gelu_impl = torch.nn.GELU()  # as in vLLM, where transformers approximates it
    model.save_pretrained(folder)
    return model


def load_chat_model():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        CHAT_MODEL, dtype=torch.float32, attn_implementation="eager"
    )
    return model, transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)


def random_prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


class Fp8Cache(transformers.DynamicCache):
    def update(self, key, value, *arguments, **keywords):
        key, value = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (key, value))
        return super().update(key, value, *arguments, **keywords)


@torch.no_grad()
def assert_greedy(model, prompt, tokens, logprobs, tolerance=2e-4, **inputs):
    """Each token is transformers' choice after those before it, and has the probability that transformers gives it."""
    __tracebackhide__ = True
    assert len(tokens) > 1
    logits = model(torch.tensor([prompt + tokens[:-1]]), **inputs).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1).max(-1)
    assert tokens == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), expected.values, atol=tolerance, rtol=0)
