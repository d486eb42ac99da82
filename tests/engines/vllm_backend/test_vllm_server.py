"""`vllm serve MODEL --attention-backend ATTNMUX`, with requests that arrive together."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from engine_models import CHAT_MODEL, assert_greedy, load_chat_model
from local_server import serving

STORY = " ".join(f"On day {day} the keeper of the lighthouse counted {3 * day + 2} ships." for day in range(1, 5))
QUESTIONS = ["What is the capital of France?", "Write a line of Python.", f"{STORY} Which day was busiest?"]
OPTIONS = [
    *("--attention-backend", "ATTNMUX", "--dtype", "float32", "--enforce-eager", "--enable-prompt-tokens-details"),
    *("--max-model-len", "256", "--max-num-batched-tokens", "64", "--max-num-seqs", "4"),
    *("--block-size", "16", "--kv-cache-memory-bytes", str(2**26)),
]


def test_the_openai_server_gives_transformers_tokens(tmp_path):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", CHAT_MODEL, *OPTIONS]
    environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with serving(command, environment, tmp_path / "log") as post:

        def ask(question):
            request = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 6}
            return post("/v1/chat/completions", request | {"logprobs": True, "return_token_ids": True})

        with ThreadPoolExecutor(len(QUESTIONS)) as pool:
            answers = list(pool.map(ask, QUESTIONS))
        answers.append(ask(f"{STORY} How many ships came on day 2?"))
        (served,) = post("/collective_rpc", {"method": "served"})["results"]

    assert list(served["calls"]) == ["math"]
    assert answers[2]["usage"]["prompt_tokens"] > 64
    assert answers[3]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    model, _ = load_chat_model()
    for answer in answers:
        (choice,) = answer["choices"]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        assert_greedy(model, answer["prompt_token_ids"], choice["token_ids"], logprobs)
