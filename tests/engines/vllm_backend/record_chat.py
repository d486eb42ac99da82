"""Serves made-up conversations with vLLM's scheduler, and writes each step's (queries, keys) to the given JSON file.

No model runs, so time is counted in steps. The result is the same on every run.
"""

import heapq
import json
import math
import random
import sys
import tempfile
from pathlib import Path

from engine_models import CONFIGS, VOCABULARY
from vllm import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from whole_engine import running

CONVERSATIONS, STEPS_BETWEEN_ARRIVALS, SYSTEM_PROMPT = 160, 10, 600
# Each range is drawn from log-uniformly. A first message may hold a document.
TURNS, FIRST_MESSAGE, MESSAGE, REPLY, PAUSE = (2, 6), (30, 4000), (15, 400), (40, 500), (50, 500)
LONGEST = 8192
# The cache has room for 480,000 tokens, about as Llama-3-8B's has on an H100.
OPTIONS = {"max_model_len": LONGEST, "max_num_batched_tokens": 2048, "max_num_seqs": 128}
OPTIONS |= {"num_gpu_blocks_override": 30_000, "kv_cache_memory_bytes": 2**28}


def serve(core):
    """Yields each step's batch."""
    generator, scheduler = random.Random(0), core.scheduler

    def draw(bounds):
        return round(math.exp(generator.uniform(*map(math.log, bounds))))

    def text(length):
        return generator.choices(range(3, VOCABULARY), k=length)

    system, arrival, due, serving, now = text(SYSTEM_PROMPT), 0.0, [], {}, 0
    for conversation in range(CONVERSATIONS):
        due.append((arrival, conversation, draw(TURNS), system + text(draw(FIRST_MESSAGE))))
        arrival += generator.expovariate(1 / STEPS_BETWEEN_ARRIVALS)

    while due or serving:
        while due and due[0][0] <= now:
            _, conversation, turns, prompt = heapq.heappop(due)
            sampling = SamplingParams(max_tokens=draw(REPLY), ignore_eos=True)
            request = Request(f"{conversation}.{turns}", prompt, sampling, None, block_hasher=core.request_block_hasher)
            serving[request.request_id] = request, conversation, turns
            scheduler.add_request(request)
        now += 1
        step = scheduler.schedule()
        requests = [serving[name][0] for name in step.num_scheduled_tokens]
        if requests:  # the scheduler has already counted this step's tokens as computed
            yield [(step.num_scheduled_tokens[each.request_id], each.num_computed_tokens) for each in requests]
        sampled = [text(int(each.num_computed_tokens == each.num_tokens)) for each in requests]
        scheduler.update_from_output(step, ModelRunnerOutput(list(step.num_scheduled_tokens), sampled))
        for request in filter(Request.is_finished, requests):
            _, conversation, turns = serving.pop(request.request_id)
            prompt = [*request.all_token_ids, *text(draw(MESSAGE))]
            if turns > 1 and len(prompt) + REPLY[1] <= LONGEST:
                heapq.heappush(due, (now + draw(PAUSE), conversation, turns - 1, prompt))


def main():
    config = CONFIGS["llama"]()
    config.architectures, config.max_position_embeddings = ["LlamaForCausalLM"], LONGEST
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        with running(folder, load_format="dummy", enforce_eager=True, async_scheduling=False, **OPTIONS) as engine:
            steps = list(serve(engine.llm_engine.engine_core.engine_core))
    Path(sys.argv[1]).write_text(json.dumps(steps, separators=(",", ":")))


if __name__ == "__main__":
    main()
