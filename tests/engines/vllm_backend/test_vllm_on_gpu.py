"""The whole engine on vLLM's CUDA platform, in bf16, with real graphs and our kernels."""

import copy

import pytest
import torch
from engine_models import VOCABULARY, Fp8Cache, make_model, random_prompts
from vllm import SamplingParams
from whole_engine import running

import attnmux

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="ROCm's platform has no stand-in")]
EVERY_LOGPROB = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, detokenize=False, logprobs=VOCABULARY)
OPTIONS = {"dtype": "bfloat16", "max_logprobs": VOCABULARY, "max_model_len": 512}
OPTIONS["gpu_memory_utilization"] = 0.01  # the cache's size is given, but vLLM still wants this share free
# The model, its longest prompt, and the engine's options.
CASES = {
    "grouped": ("llama", 150, {}),
    "fp8": ("llama", 150, {"kv_cache_dtype": "fp8"}),
    "softcap": ("gemma-2", 150, {}),
    "sinks": ("gpt-oss", 150, {}),
    "mla": ("deepseek", 330, {"max_num_batched_tokens": 160}),
}


def generate(engine, longest):
    """A prompt is cut into chunks that share batches with decodes, and then is found in the prefix cache."""
    prompts, results = random_prompts(3, longest, 21), []
    assert engine.reset_prefix_cache()
    for batch in (prompts, [prompts[1] + prompts[2][:5], prompts[0][:1]]):
        results += engine.generate([{"prompt_token_ids": each} for each in batch], EVERY_LOGPROB, use_tqdm=False)
    assert results[1].num_cached_tokens == 0 and results[3].num_cached_tokens >= 32
    assert len({token for result in results for token in result.outputs[0].token_ids}) > 8
    return results


def forget_graphs(worker):
    worker.model_runner.cudagraph_manager._graphs_captured = False


def logprobs(result):
    return torch.tensor([[each[token].logprob for token in range(VOCABULARY)] for each in result.outputs[0].logprobs])


@torch.no_grad()
def transformers_logprobs(model, result, is_fp8):
    """After the tokens that vLLM chose, since in bf16 a near tie may go either way."""
    prompt, cache = result.prompt_token_ids, Fp8Cache() if is_fp8 else None
    logits = model(torch.tensor([[*prompt, *result.outputs[0].token_ids[:-1]]]), past_key_values=cache).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1)


def distance(first, second):
    return (first - second).square().mean().sqrt().item()


@pytest.mark.parametrize("case", CASES)
def test_logprobs_are_transformers_with_and_without_graphs(case, tmp_path, monkeypatch):
    name, longest, options = CASES[case]
    exact = make_model(name, tmp_path)
    rounded = copy.deepcopy(exact)
    for wide, narrow in zip(exact.parameters(), rounded.parameters(), strict=True):  # not the rotary frequencies
        narrow.data = narrow.data.bfloat16()
        wide.data = narrow.data.float()

    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(id(graph)) or replay(graph))
    with attnmux.record() as calls, running(tmp_path, **OPTIONS | options) as engine:
        replays.clear()
        with_graphs = generate(engine, longest)
        replayed = len(replays)
        engine.collective_rpc(forget_graphs)
        without_graphs = generate(engine, longest)
    print(f"{case}: calls {dict(calls)}, and {replayed} replays of {len(set(replays))} graphs")

    references = {}
    for mode, results in (("graphs", with_graphs), ("eager", without_graphs)):
        references[mode] = [
            [transformers_logprobs(model, result, case == "fp8") for model in (exact, rounded)] for result in results
        ]
    # vLLM rounds as often as transformers does in bf16, so that model's worst request sets the scale.
    rounding = max(distance(*pair) for pairs in references.values() for pair in pairs)
    errors = [
        distance(logprobs(result), expected)
        for result, (expected, _) in zip(
            with_graphs + without_graphs, references["graphs"] + references["eager"], strict=True
        )
    ]
    gaps = []
    for first, second in zip(with_graphs, without_graphs, strict=True):
        is_same = torch.tensor(first.outputs[0].token_ids) == torch.tensor(second.outputs[0].token_ids)
        alike = 1 + int(is_same.cumprod(0).sum())  # the steps that follow the same tokens
        gaps.append(distance(logprobs(first)[:alike], logprobs(second)[:alike]))
    print(f"{case}: RMS error {max(errors):.4f}, transformers' {rounding:.4f}, graphs from eager {max(gaps):.4f}")
    assert all(each <= 2 * rounding for each in errors + gaps), (errors, gaps, rounding)
    assert 0 < replayed == len(replays)
    assert calls and calls.keys() <= {"hopper", "cuda"}
