"""`generate_batch` under attnmux gives the tokens of `generate`, and reads the cache in place."""

import gc

import pytest
import torch
from model_checks import model_dtype
from tiny_models import CONFIGS, LAYERS, WINDOW, build, use
from transformers_checks import watch_calls

import attnmux

transformers = pytest.importorskip("transformers")
pytest.importorskip("attnmux.integrations.transformers")
pytest.importorskip("psutil")  # by which transformers sizes a cache on the CPU
from continuous_checks import PAGE, check_greedy, generate, generate_batch  # noqa: E402
from transformers.generation.continuous_batching import input_outputs  # noqa: E402
from transformers.generation.continuous_batching.model_runner import ModelRunner  # noqa: E402

VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
STEPS = WINDOW + 3
TOKENS = torch.randint(3, 96, (80,), generator=torch.Generator().manual_seed(1)).tolist()
PROMPTS = [TOKENS[:3], TOKENS[3:40], TOKENS[40:41], TOKENS[3:20] + TOKENS[41:50], TOKENS[50:59]]
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss"]


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """transformers collects garbage round each session, which would be most of this file's time."""
    monkeypatch.setattr(gc, "collect", lambda *args: 0)


@pytest.fixture
def padded(monkeypatch):
    """Pads the tokens, the requests and the slots as for CUDA graphs."""
    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda self: True, lambda self, value: None), raising=False)
    return {"q_padding_interval_size": 8, "kv_padding_interval_size": 64, "max_requests_per_batch": 8}


def decoder(name, device="cpu", **changes):
    model = build(name, generates=True, implementation="attnmux", **changes)
    for layer in model.model.layers:
        if hasattr(layer.self_attn, "sinks"):
            layer.self_attn.sinks.data.normal_(2, 1)
    return model.to(device, model_dtype(torch.device(device)))


def named(calls, function):
    return [call for call in calls if call["function"] == function]


@pytest.mark.parametrize("name", DECODERS)
def test_tokens_are_those_of_generate(name, device):
    """On a GPU, transformers' defaults capture graphs and overlap two batches."""
    model = decoder(name, device)
    if name == "gpt_oss" and device.type != "cpu":
        model.set_experts_implementation("batched_mm")  # the eager experts wait for the GPU, which no graph may
    with attnmux.record() as calls:
        results = generate_batch(model, PROMPTS, STEPS)
    assert calls.total() >= LAYERS * (STEPS if device.type == "cpu" else 2)
    assert device.type == "cpu" or "math" not in calls
    assert model.config._attn_implementation == "attnmux"
    check_greedy(model, PROMPTS, results)
    if device.type == "cpu":
        assert [result.generated_tokens for result in results] == [generate(model, each, STEPS) for each in PROMPTS]


@pytest.mark.gpu
def test_no_batch_is_sent_while_the_inputs_are_yet_to_be_cleared(monkeypatch):
    pair, is_cleared = input_outputs.HostDeviceIOPair, []
    reset, transfer, cleared = pair.reset, pair.transfer_inputs_h2d, torch.cuda.Event()

    def slow_reset(self):
        torch.cuda._sleep(10**8)
        reset(self)
        cleared.record()
        is_cleared.append(True)

    def checked_transfer(self, stream):
        is_cleared.append(cleared.query())
        transfer(self, stream)

    monkeypatch.setattr(pair, "reset", slow_reset)
    monkeypatch.setattr(pair, "transfer_inputs_h2d", checked_transfer)
    model = decoder("llama", "cuda")
    check_greedy(model, PROMPTS, generate_batch(model, PROMPTS, STEPS))
    assert len(is_cleared) > STEPS and all(is_cleared)


@pytest.mark.parametrize("name", DECODERS)
def test_padding_changes_nothing(name, padded, monkeypatch):
    model, calls = decoder(name), watch_calls(monkeypatch)
    check_greedy(model, PROMPTS, generate_batch(model, PROMPTS, STEPS, **padded))
    offsets = [call["cu_seqlens_q"] for call in calls if "cu_seqlens_q" in call]
    assert {len(each) - 1 for each in offsets} >= {8}  # more than there are requests


def test_full_layers_read_every_kind_of_batch_in_place(monkeypatch):
    model, calls = decoder("llama"), watch_calls(monkeypatch)
    generate_batch(model, PROMPTS, STEPS)
    paged = named(calls, "paged_attention")
    assert len(named(calls, "varlen_attention")) == LAYERS  # the first batch, which has no past
    assert {call["max_seqlen_q"] > 1 for call in paged} == {True, False}
    assert len({call["key_cache"].data_ptr() for call in paged}) == LAYERS
    assert {call["key_cache"].shape[1] for call in paged} == {PAGE}


def test_windowed_layers_decode_in_place(monkeypatch):
    model, calls = decoder("mistral"), watch_calls(monkeypatch)
    generate_batch(model, PROMPTS[:1], STEPS)
    assert len(named(calls, "varlen_attention")) == LAYERS
    assert len(named(calls, "paged_attention")) == LAYERS * (STEPS - 1)


def test_a_shared_prefix_is_computed_once(monkeypatch):
    model, calls = decoder("llama"), watch_calls(monkeypatch)
    prompts = [TOKENS[: 4 * PAGE] + TOKENS[start : start + 3] for start in (40, 50, 60)]
    check_greedy(model, prompts, generate_batch(model, prompts, 2, max_requests_per_batch=1))
    chunks = [len(call["query"]) for call in calls if "cu_seqlens_q" in call and len(call["query"]) > 1]
    assert chunks[::LAYERS] == [4 * PAGE + 3, 3, 3]


def test_requests_may_outgrow_the_block_table():
    model = decoder("llama")
    check_greedy(model, PROMPTS[:1], generate_batch(model, PROMPTS[:1], STEPS, max_blocks_per_request=2))


def test_no_step_reads_a_tensor_on_the_host(padded, monkeypatch):
    """Which a graph could not capture. The CPU's kernels do, so they are left out."""

    def attend(query, *args, **kwargs):
        return torch.zeros_like(query)

    def forbidden(*args, **kwargs):
        raise AssertionError("the host read a tensor")

    def forward(self, *args):
        with monkeypatch.context() as patch:
            for method in ("item", "tolist", "nonzero", "__bool__", "__int__", "__index__"):
                patch.setattr(torch.Tensor, method, forbidden)
            original(self, *args)

    original = ModelRunner._forward_process_and_sample
    monkeypatch.setattr(ModelRunner, "_forward_process_and_sample", forward)
    for name in ("varlen_attention", "paged_attention", "append_kv", "write_kv"):
        monkeypatch.setattr(attnmux, name, attend)
    for name in ("llama", "gemma2"):
        generate_batch(decoder(name), PROMPTS, 3, **padded)


@pytest.mark.parametrize("name", ["attnmux", "sdpa"])
def test_graphs_are_the_default_for_our_name_alone(name, monkeypatch):
    from transformers.generation.continuous_batching import initialization

    seen = []
    decide = initialization.decide_use_cuda_graphs
    monkeypatch.setattr(initialization, "decide_use_cuda_graphs", lambda **given: seen.append(given) or decide(**given))
    model = use(decoder("llama"), name)
    with attnmux.record() as calls:
        results = generate_batch(model, PROMPTS[:2], 2)
    assert [each["is_attn_mask_needed"] for each in seen] == [name != "attnmux"]
    assert bool(calls) == (name == "attnmux")
    check_greedy(model, PROMPTS[:2], results)


def test_the_model_still_serves_ordinary_calls():
    model = decoder("gemma2")
    results = generate_batch(model, PROMPTS[:1], STEPS)
    assert generate(model, PROMPTS[0], STEPS) == results[0].generated_tokens


LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
LATENT |= {"num_key_value_heads": 4, "head_dim": 8, "first_k_dense_replace": LAYERS}


@pytest.mark.parametrize(("name", "changes", "since"), [("diffllama", {}, (5, 24)), ("deepseek_v3", LATENT, (5, 25))])
def test_models_that_change_what_they_cached(name, changes, since, monkeypatch):
    if since > VERSION:
        pytest.skip("this transformers cannot cache them")
    monkeypatch.setitem(CONFIGS, name, CONFIGS["llama"])
    model = decoder(name, **changes)
    check_greedy(model, PROMPTS, generate_batch(model, PROMPTS, 4))


@pytest.mark.filterwarnings("ignore:.*does not use transformers' attention interface")
@pytest.mark.parametrize("name", ["bloom", "gpt_neo", "doge"])
def test_a_model_that_would_mix_requests_up_is_refused(name):
    with pytest.raises(NotImplementedError, match=r"cannot batch \w+ForCausalLM continuously"):
        generate_batch(build(name, generates=True, implementation="attnmux"), PROMPTS, 2)


@pytest.mark.exhaustive
def test_compiled_steps():
    model, config = decoder("gemma2"), transformers.CompileConfig(backend="eager", mode=None, fullgraph=False)
    results = generate_batch(model, PROMPTS, STEPS, varlen_compile_config=config, decode_compile_config=config)
    check_greedy(model, PROMPTS, results)
