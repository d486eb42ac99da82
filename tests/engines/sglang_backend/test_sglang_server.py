"""`sglang serve --attention-backend attnmux`, with SGLang's graph runner, against transformers."""

import json
import os
import sys
from pathlib import Path

import pytest
from engine_models import CHAT_MODEL, assert_greedy, load_chat_model, make_model, random_prompts
from local_server import serving

OPTIONS = [
    *("--attention-backend", "attnmux", "--device", "cpu", "--dtype", "float32", "--grammar-backend", "none"),
    *("--skip-tokenizer-init", "--skip-server-warmup", "--disable-overlap-schedule", "--watchdog-timeout", "3600"),
    *("--chunked-prefill-size", "48", "--max-running-requests", "4", "--max-total-tokens", "2048"),
    *("--context-length", "256", "--cuda-graph-bs-decode", "4"),  # so that every replay is padded
]
GREEDY = {"sampling_params": {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}, "return_logprob": True}


def check_server(path, model, folder, *options, prompts=None):
    """A prompt is cut into chunks, and then is found in the radix cache. Returns the answers."""
    command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", str(path), *OPTIONS, *options]
    environment = {**os.environ, "ATTNMUX_TEST_SERVED": str(folder / "served.json")}
    prompts = prompts or random_prompts(3, 70, 21)
    later = [prompts[1] + prompts[2][:5], prompts[0][:1], prompts[2]]
    with serving(command, environment, folder / "log") as post:
        answers = [answer for batch in (prompts, later) for answer in post("/generate", {"input_ids": batch, **GREEDY})]
    for prompt, answer in zip(prompts + later, answers, strict=True):
        logprobs = [each[0] for each in answer["meta_info"]["output_token_logprobs"]]
        assert_greedy(model, prompt, answer["output_ids"], logprobs)
    assert answers[3]["meta_info"]["cached_tokens"] >= 64
    assert len({token for answer in answers for token in answer["output_ids"]}) > 8
    served = json.loads((folder / "served.json").read_text())
    assert served["replays"] and served["calls"] and served["calls"].keys() <= {"math", "torch"}
    return answers


def test_window_and_softcap(tmp_path):
    check_server(tmp_path, make_model("gemma-2", tmp_path), tmp_path, "--page-size", "1")


def test_mla_on_pages_of_16_with_mixed_batches(tmp_path):
    check_server(tmp_path, make_model("deepseek", tmp_path), tmp_path, "--page-size", "16", "--enable-mixed-chunk")


def test_trees_of_drafts(tmp_path):
    options = "--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", "6"
    answers = check_server(tmp_path, make_model("llama", tmp_path), tmp_path, *options)
    assert answers[-1]["meta_info"]["spec_verify_ct"] < 7  # asked again, its answer is among the drafts


def test_a_chat_model(tmp_path):
    model, tokenizer = load_chat_model()
    story = " ".join(f"On day {day} the keeper of the lighthouse counted {3 * day + 2} ships." for day in range(1, 6))
    prompts = tokenizer(["The capital of France is", story, "def fibonacci(n):\n    if n < 2:"]).input_ids
    check_server(CHAT_MODEL, model, tmp_path, prompts=prompts)


@pytest.mark.exhaustive
def test_a_draft_model_on_another_backend(tmp_path):
    options = [
        *("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", str(tmp_path)),
        *("--speculative-num-steps", "2", "--speculative-eagle-topk", "2", "--speculative-num-draft-tokens", "4"),
        *("--speculative-draft-attention-backend", "triton"),
    ]
    answers = check_server(tmp_path, make_model("llama", tmp_path), tmp_path, *options)
    assert answers[0]["meta_info"]["spec_verify_ct"] < 7
