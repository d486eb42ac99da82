"""`transformers serve` on loopback. It needs `pip install 'transformers[serving]'`."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name three colours.", "Count from one to ten, please."]
STEPS = 8
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(server, port):
    for _ in range(600):
        assert server.poll() is None, "the server stopped"
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)
    pytest.fail("the server did not start")


def ask(port, chat):
    body = json.dumps({"model": MODEL, "messages": chat, "max_tokens": STEPS, "temperature": 0}).encode()
    address = f"http://127.0.0.1:{port}/v1/chat/completions"
    with DIRECT.open(urllib.request.Request(address, body, {"Content-Type": "application/json"}), timeout=300) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


@pytest.mark.exhaustive
def test_concurrent_chats_get_the_answers_of_generate():
    transformers = pytest.importorskip("transformers")
    for package in ("accelerate", "fastapi", "openai", "uvicorn"):
        pytest.importorskip(package)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager", dtype=torch.float32)
    chats, expected = [[{"role": "user", "content": each}] for each in QUESTIONS], []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=STEPS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True))

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "attnmux.integrations.transformers.serve", MODEL, "--continuous-batching"]
    command += ["--device=cpu", "--dtype=float32", "--host=127.0.0.1", f"--port={port}"]
    command += ["--cb-block-size=16", "--cb-num-blocks=256", "--cb-max-batch-tokens=32"]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as server:
        try:
            wait_for(server, port)
            with ThreadPoolExecutor() as pool:
                assert list(pool.map(lambda chat: ask(port, chat), chats)) == expected
        finally:
            server.terminate()
