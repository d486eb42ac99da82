"""Running `generate_batch`, and judging it by the model's own forward pass."""

import dataclasses

import torch
import transformers
from tiny_models import use

PAGE = 4


def generate_batch(model, prompts, steps, **settings):
    """Pages and batches are small, so that prompts are cut into chunks and share steps with decodes."""
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    defaults = {"page_size" if "page_size" in fields else "block_size": PAGE, "num_blocks": 256}
    defaults |= {"max_batch_tokens": 24, "return_logprobs": True}
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=steps, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**defaults | settings),
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    assert [len(result.generated_tokens) for result in results.values()] == [steps] * len(prompts)
    return list(results.values())


@torch.no_grad()
def check_greedy(model, prompts, results):
    """Each token is the likeliest under "eager" in fp32, at the same odds. In 16 bits, it is nearly the likeliest."""
    is_exact = model.dtype == torch.float32
    model = use(model, "eager").float()
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor([prompt + result.generated_tokens], device=model.device)
        odds = model(tokens[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(-1).cpu()
        chosen = odds[range(len(odds)), result.generated_tokens]
        torch.testing.assert_close(torch.tensor(result.logprobs), chosen, rtol=0, atol=1e-4 if is_exact else 0.25)
        torch.testing.assert_close(chosen, odds.amax(-1), rtol=0, atol=0 if is_exact else 0.5)


def generate(model, prompt, steps):
    tokens = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": -1}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(prompt) :].tolist()
