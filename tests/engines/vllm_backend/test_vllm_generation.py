"""The whole engine, with vLLM's GPU model runner, against transformers."""

import pytest
import torch
import transformers
from engine_models import Fp8Cache, assert_greedy, make_model, random_prompts
from vllm import SamplingParams
from whole_engine import running

exhaustive = pytest.mark.exhaustive
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False, logprobs=0)


def generate(engine, prompts):
    return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], GREEDY, use_tqdm=False)


def tokens_and_logprobs(result):
    tokens, logprobs = list(result.outputs[0].token_ids), result.outputs[0].logprobs
    return tokens, [choices[token].logprob for token, choices in zip(tokens, logprobs, strict=True)]


def assert_served(engine, graphs=True):
    for served in engine.collective_rpc("served"):
        assert served["calls"] and served["calls"].keys() <= {"math", "torch"}
        assert bool(served["replays"]) == graphs


def check_generation(engine, model, longest=70, inputs=dict, **tolerance):
    """A prompt is cut into chunks that share batches with decodes, and then is found in the prefix cache."""
    prompts = random_prompts(3, longest, 21)
    results = generate(engine, prompts)
    results += generate(engine, [prompts[1] + prompts[2][:5], prompts[0][:1]])
    assert results[3].num_cached_tokens >= 32
    assert len({token for result in results for token in result.outputs[0].token_ids}) > 8
    for result in results:
        assert_greedy(model, result.prompt_token_ids, *tokens_and_logprobs(result), **tolerance, **inputs())
    assert_served(engine)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("gemma-2", id="window and softcap"),
        pytest.param("gpt-oss", id="window and sinks"),
        pytest.param("bloom", id="ALiBi", marks=exhaustive),
        pytest.param("gemma-4", id="KV sharing", marks=exhaustive),
    ],
)
def test_tokens_are_transformers(name, tmp_path):
    model = make_model(name, tmp_path)
    with running(tmp_path) as engine:
        check_generation(engine, model)


def test_mla_with_latent_and_expanded_keys(tmp_path, monkeypatch):
    from attnmux.integrations.vllm._mla import AttnmuxMLAPrefill

    chunks, run = [], AttnmuxMLAPrefill.run_prefill_context_chunk
    monkeypatch.setattr(
        AttnmuxMLAPrefill, "run_prefill_context_chunk", lambda *given, **named: chunks.append(1) or run(*given, **named)
    )
    model = make_model("deepseek", tmp_path)
    with running(tmp_path, max_num_batched_tokens=160, max_model_len=512) as engine:
        check_generation(engine, model, longest=330)
    assert chunks


def test_speculative_decoding(tmp_path):
    model, draft = (make_model("llama", tmp_path / name) for name in ("target", "draft"))
    draft.lm_head.weight.data += 0.08 * torch.randn_like(draft.lm_head.weight)  # so that only some drafts are accepted
    draft.save_pretrained(tmp_path / "draft")
    speculation = {"model": str(tmp_path / "draft"), "attention_backend": "ATTNMUX", "num_speculative_tokens": 2}
    with running(tmp_path / "target", speculative_config=speculation, disable_log_stats=False) as engine:
        check_generation(engine, model)
        counts = {metric.name: getattr(metric, "value", None) for metric in engine.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]


@exhaustive
def test_fp8_cache(tmp_path):
    model = make_model("llama", tmp_path)
    with running(tmp_path, kv_cache_dtype="fp8") as engine:
        check_generation(engine, model, inputs=lambda: {"past_key_values": Fp8Cache()})


@exhaustive
@pytest.mark.parametrize(
    ("name", "exchange"), [("one-kv-head", "ag_rs"), ("one-kv-head", "a2a"), ("deepseek", "ag_rs")]
)
def test_decode_context_parallelism_on_two_ranks(name, exchange, tmp_path):
    model = make_model(name, tmp_path)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "dcp_comm_backend": exchange}
    with running(tmp_path, **ranks) as engine:
        check_generation(engine, model)


@exhaustive
def test_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    texts = ["Hello", "The keeper of the lighthouse counted ships. " * 6, "Water boils at a hundred degrees."]
    with running(name, skip_tokenizer_init=False, max_num_batched_tokens=256, enforce_eager=True) as engine:
        results = engine.embed(texts, use_tqdm=False)
        assert_served(engine, graphs=False)
    for result in results:
        mean = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), mean / mean.norm())


@exhaustive
def test_cross_attention():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager")
    processor = transformers.AutoProcessor.from_pretrained(name)
    seconds = torch.arange(32000) / 16000
    sounds = [(0.3 * torch.sin(pitch * seconds * (1 + seconds))).numpy() for pitch in (900, 3000)]
    requests = [{"prompt": "<|startoftranscript|>", "multi_modal_data": {"audio": (sound, 16000)}} for sound in sounds]
    sizes = {"max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 2**27}
    with running(name, skip_tokenizer_init=False, **sizes) as engine:
        results = engine.generate(requests, GREEDY, use_tqdm=False)
        assert_served(engine)
    for sound, result in zip(sounds, results, strict=True):
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features

        def decode(tokens, features=features):
            return model(features, decoder_input_ids=tokens)

        assert_greedy(decode, result.prompt_token_ids, *tokens_and_logprobs(result), tolerance=1e-3)
