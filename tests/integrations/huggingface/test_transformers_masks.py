"""The mask that "eager" would get decides the result, and is built only for a model that reads it."""

import contextlib

import pytest
import torch
from hidden_names import hidden
from model_checks import served
from tiny_models import LAYERS, LENGTH, WINDOW, build, hidden_states, tokens, use
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from transformers_checks import Squares, check

transformers = pytest.importorskip("transformers")
pytest.importorskip("attnmux.integrations.transformers")
masking = transformers.masking_utils
CPU = torch.device("cpu")
POSITIONS = torch.arange(LENGTH)[None] % 17
OFFSETS = torch.tensor([0, 17, 34, 40], dtype=torch.int32)
INPUTS = {
    "plain": {"input_ids": tokens(CPU)["input_ids"]},
    "padded": tokens(CPU),
    "position_ids": {"input_ids": tokens(CPU)["input_ids"], "position_ids": POSITIONS},
    "cu_seq_lens": {
        "input_ids": tokens(CPU)["input_ids"][:1],
        "position_ids": POSITIONS,
        "cu_seq_lens_q": OFFSETS,
        "cu_seq_lens_k": OFFSETS,
    },
}
INPUTS["padded position_ids"] = INPUTS["padded"] | {"position_ids": POSITIONS}
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}


def assert_as_eager(model, run):
    with torch.no_grad():
        expected = run(use(model, "eager"))
        torch.testing.assert_close(run(use(model, "attnmux")), expected, rtol=0, atol=1e-4)


def generated_logits(model, inputs, **options):
    options |= {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, **options, disable_compile=True).logits)


def test_layers_that_keep_only_the_last_queries_see_no_future():
    ids = tokens(CPU)["input_ids"][:1, :3]
    assert_as_eager(build("gemma4_text", generates=True), lambda model: model(ids, logits_to_keep=2).logits)


@pytest.mark.parametrize("padding", [None, "left"])
def test_layers_that_keep_only_the_last_query_read_a_static_cache(padding):
    model = build("gemma4_text", generates=True)
    # So few tokens that the cache's empty slots would get weight.
    inputs = {name: each[:2, 4:7] for name, each in tokens(CPU, padding).items()}
    assert_as_eager(model, lambda model: generated_logits(model, inputs, cache_implementation="static"))


def test_a_model_that_makes_its_own_mask_from_ours_sees_no_future():
    assert_as_eager(build("doge"), lambda model: model(tokens(CPU)["input_ids"]).last_hidden_state)


def test_a_wrong_flag_does_not_make_an_encoder_causal():
    model = build("bert")
    for layer in model.encoder.layer:
        layer.attention.self.is_causal = True
    assert_as_eager(model, lambda model: model(tokens(CPU)["input_ids"]).last_hidden_state)


@pytest.mark.parametrize(
    ("name", "padding"),
    [("llama", "left"), ("mistral", "right"), ("gemma2", "left"), ("gpt_oss", "left"), ("modernbert", "right")],
)
def test_padding_that_sees_no_key_gets_the_output_and_gradients_of_eager(name, padding, device):
    check(build(name), lambda model: model(**tokens(device, padding)).last_hidden_state, device)


def test_a_row_that_is_all_padding(device):
    inputs = tokens(device)
    inputs["attention_mask"][1] = 0
    check(build("bert"), lambda model: model(**inputs).last_hidden_state, device)


def make(function, implementation, padding=None, cache=None, length=LENGTH):
    config = use(build("mistral", attention_chunk_size=6), implementation).config
    return function(config, torch.empty(3, length, 1), padding, cache)


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal", "chunked_causal", "bidirectional_sliding_window"])
def test_a_model_that_reads_the_mask_finds_that_of_eager(kind, padding):
    function, mask = getattr(masking, f"create_{kind}_mask"), padding and tokens(CPU, padding)["attention_mask"]
    expected = make(function, "eager", mask)
    reads = (lambda each: each + 0, lambda each: torch.cat([each, each]), lambda each: each[:, :, -2:].double() * 1)
    for read in (*reads, lambda each: each.mT, lambda each: torch.tensor(each.tolist())):
        assert torch.equal(read(make(function, "attnmux", mask)), read(expected))


@pytest.mark.parametrize(
    "edit",
    [
        lambda mask: mask[:, :, -5:].fill_(0),
        lambda mask: mask[1].zero_(),
        lambda mask: mask.data.zero_(),
        lambda mask: mask.contiguous().detach().clamp_(min=-1),
        lambda mask: torch.zeros(mask.shape, out=mask),
        lambda mask: mask.numpy().fill(0),
    ],
)
def test_a_write_by_any_road_counts(edit):
    def run(model):
        mask = masking.create_causal_mask(model.config, torch.empty(3, LENGTH, 1), tokens(CPU)["attention_mask"], None)
        edit(mask)
        return model(tokens(CPU)["input_ids"], attention_mask=mask).last_hidden_state

    assert_as_eager(build("llama"), run)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4_text", "gpt2", "modernbert"])
def test_no_square_mask_is_built(name, kind):
    model = build(name, implementation="attnmux").train()
    model.gradient_checkpointing_enable({"use_reentrant": name == "gpt2"})
    with Squares(LENGTH) as squares:
        model(**INPUTS[kind])[0].sum().backward()
    assert squares.ops == []


def test_the_search_for_square_masks_finds_that_of_sdpa():
    with Squares(LENGTH) as squares:
        build("llama", implementation="sdpa")(**INPUTS["padded"])
    assert squares.ops


def test_a_static_cache_needs_no_square_mask():
    model = build("mistral", generates=True, implementation="attnmux", sliding_window=None)
    with Squares(LENGTH) as squares, Squares(LENGTH + 2) as more:
        generated_logits(model, tokens(CPU), cache_implementation="static")
    assert squares.ops + more.ops == []


class Waits(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("__bool__", "__int__", "item", "tolist", "nonzero", "unique")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("cache", "most"), [("DynamicCache", 1), ("StaticCache", 0)])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_a_step_waits_no_more_than_under_sdpa_and_serves_a_row_with_no_key(name, cache, most):
    """`generate` queues a step while the last one runs, unless something waits."""
    ids, mask = tokens(CPU).values()
    mask[2] = 0

    def step(model):
        sizes = {"max_cache_len": 48} if cache == "StaticCache" else {}
        past = getattr(transformers, cache)(config=model.config, **sizes)
        model(ids[:, :-1], mask[:, :-1], past_key_values=past)
        with Waits() as waits:
            masking.create_causal_mask(model.config, torch.empty(3, 1, 1), mask, past)
        assert waits.count <= most
        return model(ids[:, -1:], mask, past_key_values=past)[0]

    assert_as_eager(build(name), step)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_dense_training_waits_no_more_than_under_eager(name, monkeypatch):
    # On the CPU, attnmux's own call reads its result to check it.
    monkeypatch.setattr("attnmux.scaled_dot_product_attention", lambda query, *args, **options: query)

    def waits(implementation):
        model = build(name, implementation=implementation)
        with Waits() as mode:
            model(**INPUTS["plain"], use_cache=False)
        return mode.count

    assert waits("attnmux") <= waits("eager")


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("name", ["llama", "modernbert"])
def test_more_layers_wait_for_the_device_no_more_often(name, kind):
    def waits(layers):
        model = build(name, implementation="attnmux", num_hidden_layers=layers)
        with pytest.MonkeyPatch.context() as patch, Waits() as mode:
            # On the CPU, attnmux's own calls read their offsets to check them.
            patch.setattr("attnmux.varlen_attention", lambda query, *args, **options: query)
            patch.setattr("attnmux.scaled_dot_product_attention", lambda query, *args, **options: query)
            model(**INPUTS[kind])
        return mode.count

    assert waits(6) == waits(2)


def compiled(function, squares):
    def compiler(graph, _):
        for node in graph.graph.nodes:
            squares.note(node.target, node.meta.get("val"))
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    return torch.compile(function, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)


@pytest.mark.parametrize(
    ("name", "kind"), [("gemma2", "padded"), ("mistral", "position_ids"), ("llama", "cu_seq_lens"), ("gpt2", "padded")]
)
def test_compiles_whole_with_no_square_mask(name, kind):
    model, squares = build(name), Squares(LENGTH)
    if name == "gpt2":  # which hands its checkpoints the mask as an argument
        model = build(name, **NO_DROPOUT, use_cache=False).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
    ours = compiled(lambda model: model(**INPUTS[kind]).last_hidden_state, squares)
    check(model, lambda model: model(**INPUTS[kind], use_cache=False).last_hidden_state, CPU, ours=ours)
    assert squares.ops == []


def test_packing_beside_padding_compiles_whole_with_no_square_mask():
    offsets, squares = torch.tensor([0, 20, 40, 52, 80, 110], dtype=torch.int32), Squares(LENGTH)
    inputs = INPUTS["padded position_ids"] | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}

    def run(model):
        return model(**inputs).last_hidden_state

    check(build("gemma2"), lambda model: run(use(model, "attnmux")), CPU, ours=compiled(run, squares))
    assert squares.ops == []


def test_a_compiled_model_that_counts_its_own_positions_makes_dense_calls():
    def finds_offsets(inputs):
        graphs = []
        torch.compiler.reset()
        model = build("llama", implementation="attnmux")
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(**inputs)
        return "searchsorted" in graphs[-1].code

    assert not finds_offsets(INPUTS["plain"])
    assert finds_offsets(INPUTS["position_ids"])


def test_a_torch_that_cannot_count_writes_is_taken_to_have_had_some():
    def run(model):
        mask = masking.create_causal_mask(model.config, torch.empty(3, LENGTH, 1), tokens(CPU)["attention_mask"], None)
        mask[..., :WINDOW].fill_(0)
        return model(tokens(CPU)["input_ids"], attention_mask=mask).last_hidden_state

    with hidden("count_writes"):
        assert_as_eager(build("llama"), run)


def test_a_torch_that_cannot_show_where_positions_came_from_looks_for_packing():
    graphs, model = [], build("llama", implementation="attnmux")
    torch.compiler.reset()
    with hidden("comptime"):
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(**INPUTS["plain"])
    assert "searchsorted" in graphs[-1].code


def test_a_compiled_model_reads_and_writes_the_mask():
    def run(model):
        mask = masking.create_causal_mask(model.config, torch.empty(3, LENGTH, 1), tokens_mask, None)
        mask[:, :, :, :WINDOW].fill_(0)
        return model(ids, attention_mask=mask).last_hidden_state

    ids, tokens_mask = tokens(CPU).values()
    check(build("llama"), run, CPU, ours=compiled(run, Squares(LENGTH)))


def test_generate_with_a_static_cache_and_a_compiled_forward():
    model = build("mistral", generates=True)
    expected = generated_logits(model, tokens(CPU), cache_implementation="static")
    use(model, "attnmux").forward = compiled(model.forward, Squares(LENGTH))
    with served(3 * LAYERS):
        ours = generated_logits(model, tokens(CPU), cache_implementation="static")
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def test_compiled_chunks_go_into_a_static_cache():
    ids, mask = tokens(CPU).values()

    def in_chunks(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=48)
        run = compiled(model, Squares(LENGTH)) if model.config._attn_implementation == "attnmux" else model
        chunks = [run(ids[:, end - 20 : end], mask[:, :end], past_key_values=cache)[0] for end in (20, 40)]
        return torch.cat(chunks, 1)

    assert_as_eager(build("llama"), in_chunks)


def test_export():
    model = build("llama", use_cache=False)
    expected = hidden_states(model, tokens(CPU, "right"))
    program = torch.export.export(use(model, "attnmux"), (), tokens(CPU))
    with served(LAYERS):
        torch.testing.assert_close(hidden_states(program.module(), tokens(CPU, "right")), expected, rtol=0, atol=1e-4)


def offload():
    """As `save_on_cpu` does with pinned memory."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: torch.empty(tensor.size(), dtype=tensor.dtype).copy_(tensor), lambda copy: copy
    )


@pytest.mark.parametrize("kind", [kind for kind in INPUTS if kind != "padded position_ids"])  # "eager" packs no such
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_that_offload_the_mask(reentrant, kind):
    gradients = []
    for implementation, context in (("eager", contextlib.nullcontext), ("attnmux", offload)):
        model = build("gpt2", implementation=implementation, **NO_DROPOUT).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with context():
            loss = model(**INPUTS[kind], use_cache=False)[0][..., 0].mean()
        loss.backward()
        gradients.append(model.h[0].attn.c_attn.weight.grad)
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5)


def test_packed_dropout_refuses_a_reentrant_checkpoint_that_offloads_the_mask():
    model = build("gpt2", implementation="attnmux", attn_pdrop=0.5).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with offload(), pytest.raises(NotImplementedError, match="use_reentrant=False"):
        model(**INPUTS["position_ids"])
