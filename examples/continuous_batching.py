"""Serve a Llama-style model by continuous batching over a paged KV cache, with greedy decoding.

Each step packs one token of every running request with chunks of the prompts that have just been admitted, and runs
them through the model as one batch. With --compare the outputs are checked against transformers' own `generate`.
"""

import argparse
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import attnmux

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "Hi!",
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue during the day, but turns red and orange when the sun sets.",
    "Name three prime numbers.",
)


@dataclass
class Request:
    tokens: list[int]  # the prompt, then what has been generated
    longest: int
    pages: list[int] = field(default_factory=list)
    cached: int = 0


@dataclass
class Step:
    """What every layer needs to know of one batch."""

    caches: Tensor  # (layers, 2, pages, page size, KV heads, head dim)
    block_table: Tensor
    offsets: Tensor
    lengths_before: Tensor
    lengths_after: Tensor


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, step: Step, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))  # to (tokens, heads, head dim)
    key_cache, value_cache = step.caches[module.layer_idx]
    cache = key_cache, value_cache, step.block_table
    attnmux.append_kv(key, value, *cache, step.lengths_before, cu_seqlens=step.offsets)
    out = attnmux.paged_attention(query, *cache, step.lengths_after, cu_seqlens_q=step.offsets, scale=scaling)
    return out[None], None


AttentionInterface.register("attnmux_paged", attend)


class Server:
    def __init__(self, model: Any, pages: int, page_size: int = 16, step_tokens: int = 256) -> None:
        config = model.config
        self.model, self.page_size, self.step_tokens = model, page_size, step_tokens
        shape = (config.num_hidden_layers, 2, pages, page_size, config.num_key_value_heads, config.head_dim)
        self.caches = torch.empty(shape, dtype=model.dtype, device=model.device)  # unused slots may hold anything
        self.free_pages = list(range(pages))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        requests = [Request(list(prompt), len(prompt) + new_tokens) for prompt in prompts]
        self.waiting.extend(requests)
        self.model.set_attn_implementation("attnmux_paged")
        while self.waiting or self.running:
            self.admit()
            self.step()
        return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]

    def admit(self) -> None:
        """A request takes all the pages that it may need at once, so none is ever stopped for lack of one."""
        while self.waiting and (needed := -(-self.waiting[0].longest // self.page_size)) <= len(self.free_pages):
            request = self.waiting.popleft()
            request.pages = [self.free_pages.pop() for _ in range(needed)]
            self.running.append(request)
        if not self.running:
            raise ValueError(f"a request needs {needed} pages, but the cache has {len(self.free_pages)}")

    def step(self) -> None:
        batch, room = [], self.step_tokens
        for request in self.running:  # the oldest first, which are those that decode
            if count := min(len(request.tokens) - request.cached, room):
                batch.append((request, range(request.cached, request.cached + count)))
                room -= count
        for (request, span), token in zip(batch, self.next_tokens(batch), strict=True):
            request.cached = span.stop
            if request.cached < len(request.tokens):
                continue  # in the middle of its prompt
            request.tokens.append(token)
            if token == self.model.config.eos_token_id or len(request.tokens) == request.longest:
                self.running.remove(request)
                self.free_pages += request.pages

    @torch.no_grad()
    def next_tokens(self, batch: list[tuple[Request, range]]) -> list[int]:
        def tensor(values: list[Any]) -> Tensor:
            return torch.tensor(values, device=self.model.device)

        spans = [span for _, span in batch]
        step = Step(
            self.caches,
            pad_sequence([tensor(request.pages) for request, _ in batch], batch_first=True),
            tensor([0, *accumulate(map(len, spans))]),
            tensor([span.start for span in spans]),
            tensor([span.stop for span in spans]),
        )
        tokens = tensor([[request.tokens[position] for request, span in batch for position in span]])
        positions = tensor([[position for span in spans for position in span]])
        last = step.offsets[1:] - 1
        logits = self.model(tokens, position_ids=positions, use_cache=False, logits_to_keep=last, step=step).logits
        return logits[0].argmax(-1).tolist()


def generate_with_transformers(model: Any, prompt: list[int], new_tokens: int) -> list[int]:
    model.set_attn_implementation("eager")
    tokens = torch.tensor([prompt], device=model.device)
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new_tokens, do_sample=False)
    return output[0, len(prompt) :].tolist()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--pages", type=int, default=16, help="of 16 tokens each; requests wait for free ones")
    parser.add_argument("--step-tokens", type=int, default=48, help="the most tokens in one batch")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compare", action="store_true", help="check against transformers; exact only in fp32")
    options = parser.parse_args(arguments)
    if min(options.new_tokens, options.pages, options.step_tokens) < 1:
        parser.error("--new-tokens, --pages and --step-tokens must be at least 1")

    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(options.device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": prompt}] for prompt in options.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    server = Server(model, options.pages, step_tokens=options.step_tokens)
    with attnmux.record() as calls:
        try:
            outputs = server.generate(prompts, options.new_tokens)
        except ValueError as error:
            parser.error(str(error))
    for text, output in zip(options.prompts, outputs, strict=True):
        print(f"> {text}\n{tokenizer.decode(output, skip_special_tokens=True)}\n")
    print(f"attention calls by backend: {dict(calls)}")
    if not options.compare:
        return 0
    expected = [generate_with_transformers(model, prompt, options.new_tokens) for prompt in prompts]
    equal = sum(ours == theirs for ours, theirs in zip(outputs, expected, strict=True))
    print(f"{equal} of {len(prompts)} outputs equal transformers' own")
    return int(equal < len(prompts))


if __name__ == "__main__":
    raise SystemExit(main())
