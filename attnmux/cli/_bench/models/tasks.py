"""A case's model, and the work that is timed on it."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

import attnmux.integrations.transformers  # noqa: F401
from attnmux.cli._bench.models.cases import Case

# Takes a model, and a function that starts the clock again. Returns some of the output, to judge.
Task = Callable[[Any, Callable[[], None]], Tensor]

_QWEN3 = {
    "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
    "max_position_embeddings": 40960, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
_TINY_QWEN3 = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 2048}
_TINY_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "fullatt_block_indexes": [1]}
_JUDGED_COLUMNS = 64


def build(case: Case, device: torch.device) -> Any:
    """In float32, under "sdpa"."""
    library: Any = transformers
    tower: Any = Qwen2_5_VisionTransformerPretrainedModel
    with torch.random.fork_rng([] if device.type == "cpu" else [device]), device:
        torch.manual_seed(0)
        if case.task == "encode":
            config = tower.config_class(**_TOWER | (_TINY_TOWER if case.tiny else {}))
            return tower._from_config(config, attn_implementation="sdpa").eval()
        config = library.Qwen3Config(**_QWEN3 | (_TINY_QWEN3 if case.tiny else {}))
        return library.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").train(case.task == "train")


def _tokens(device: torch.device, *shape: int) -> Tensor:
    return torch.randint(1, _TINY_QWEN3["vocab_size"], shape, generator=torch.Generator().manual_seed(0)).to(device)


def _right_padding(case: Case, device: torch.device) -> Tensor:
    return (torch.arange(max(case.lengths)) < torch.tensor(case.lengths)[:, None]).to(device)


def _train(case: Case, device: torch.device) -> Task:
    """With the inputs that transformers' collators give."""
    inputs: dict[str, Any]
    if case.packed:
        positions = torch.cat([torch.arange(length, device=device) for length in case.lengths])[None]
        offsets = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device=device)
        inputs = {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        inputs |= {"max_length_q": max(case.lengths), "max_length_k": max(case.lengths)}
        real = torch.ones_like(positions, dtype=torch.bool)
    else:
        real = _right_padding(case, device)
        inputs = {} if real.all() else {"attention_mask": real.long()}
    ids, rows = _tokens(device, *real.shape), real.flatten().nonzero()[:, 0]
    labels = ids.masked_fill(~real, -100)

    def run(model: Any, restart: Callable[[], None]) -> Tensor:
        output = model(ids, labels=labels, use_cache=False, **inputs)
        if output.loss.requires_grad:
            output.loss.backward()
            model.zero_grad()
        return output.logits.detach().flatten(0, 1)[rows, :_JUDGED_COLUMNS]  # type: ignore[no-any-return]

    return run


def _encode(case: Case, device: torch.device) -> Task:
    grids = torch.tensor([[1, side, side] for side in case.lengths], device=device)
    patches = sum(side**2 for side in case.lengths)
    pixels = torch.randn(patches, 3 * 2 * 14 * 14, generator=torch.Generator().manual_seed(0)).to(device)

    @torch.no_grad()
    def run(model: Any, restart: Callable[[], None]) -> Tensor:
        return model(pixels, grids).pooler_output[:, :_JUDGED_COLUMNS]  # type: ignore[no-any-return]

    return run


def _generate(case: Case, device: torch.device) -> Task:
    """The clock starts after the prompt, whose time would otherwise hide that of the steps."""
    padding = _right_padding(case, device).flip(1).long()
    ids = _tokens(device, *padding.shape)

    def run(model: Any, restart: Callable[[], None]) -> Tensor:
        seen: list[Tensor] = []

        def choose(tokens: Tensor, scores: Tensor) -> Tensor:
            """The same tokens for every contender, since rounding would lead random weights apart."""
            seen.append(scores[:, :_JUDGED_COLUMNS].clone())
            scores[:, len(seen)] = torch.inf
            if len(seen) == 1:
                restart()
            return scores

        model.generate(
            ids,
            attention_mask=padding,
            max_new_tokens=case.steps + 1,
            do_sample=False,
            logits_processor=transformers.LogitsProcessorList([choose]),
            cache_implementation="static" if case.static else None,
        )
        return torch.stack(seen[: case.steps + 1])

    return run


def task(case: Case, device: torch.device) -> Task:
    return {"train": _train, "encode": _encode, "generate": _generate}[case.task](case, device)


def tokens_timed(case: Case) -> int:
    if case.task == "generate":
        return case.steps * len(case.lengths)
    return sum(length**2 if case.task == "encode" else length for length in case.lengths)
