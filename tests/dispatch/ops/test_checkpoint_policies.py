"""Selective checkpoints: lists that name torch's attention ops, and the dropout state under any policy."""

import ast
import functools
from pathlib import Path

import pytest
import saved_program
import torch
from calls import FORWARD, assert_same, qkv, randn, with_gradients
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import attnmux
from attnmux import attention_backward, attention_forward, varlen_attention
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.compat.flash_attn import flash_attn_func

pytestmark = pytest.mark.slow

aten = torch.ops.aten
CPU = torch.device("cpu")
FLASH = aten._scaled_dot_product_flash_attention.default
TORCHS_OPS = [
    FLASH,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_fused_attention_overrideable.default,
    aten._scaled_dot_product_attention_math.default,
]
SAVED_PROGRAM = Path(__file__).with_name("saved") / "0.1.0.pt2"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    attnmux.deactivate()


def selective(function, policy, **options):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda *inputs: checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts, **options)


class Explicit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value):
        out, _, state = attention_forward(query, key, value, dropout_p=0.3)
        ctx.save_for_backward(query, key, value, out, *state)
        return out

    @staticmethod
    def backward(ctx, grad):
        *tensors, stats, seed, offset = ctx.saved_tensors
        return attention_backward(grad, *tensors, (stats, seed, offset), dropout_p=0.3)


@functools.cache
def halves(device):
    return torch.tensor([0, 12, 24], device=device)


def packed(query, key, value):
    tensors = [each[0].transpose(0, 1) for each in (query, key, value)]
    offsets = halves(query.device)
    return varlen_attention(*tensors, offsets, offsets, 12, 12, dropout_p=0.3)


def jagged(query, key, value):
    offsets = halves(query.device)
    nested = [torch.nested.nested_tensor_from_jagged(each[0].transpose(0, 1), offsets) for each in (query, key, value)]
    return sdpa(*[each.transpose(1, 2) for each in nested], dropout_p=0.3).values()


WITH_DROPOUT = {
    "dense": lambda *tensors: sdpa(*tensors, dropout_p=0.3, return_lse=True),
    "activated": lambda *tensors: torch.nn.functional.scaled_dot_product_attention(*tensors, dropout_p=0.3),
    "packed": packed,
    "jagged": jagged,
    "explicit": Explicit.apply,
    "flash-attn": lambda *tensors: flash_attn_func(*tensors, 0.3),
}


def seeded(function, inputs):
    torch.manual_seed(0)
    return with_gradients(function, inputs)


@pytest.mark.parametrize("call", WITH_DROPOUT)
@pytest.mark.parametrize("saved", [FORWARD, FLASH], ids=str)
def test_a_saved_call_keeps_its_dropout_mask(device, call, saved, serving_everything):
    if call == "activated":
        attnmux.activate()
    function, tensors = WITH_DROPOUT[call], qkv(device, 24, 24, grad=True)
    expected = seeded(function, tensors)
    with attnmux.record() as calls:
        assert_same(seeded(selective(function, [saved], preserve_rng_state=False), tensors), expected)
    assert calls.total() == 1


@pytest.mark.parametrize("saved", [[], [FORWARD], [aten.randint.default], [FORWARD, aten.randint.default]], ids=str)
def test_dropout_under_other_policies(saved):
    function, tensors = WITH_DROPOUT["dense"], qkv(CPU, grad=True)
    assert_same(seeded(selective(function, saved), tensors), seeded(function, tensors))


def test_a_saved_call_leaves_later_dropout_in_step():
    def layer(*tensors):
        return torch.nn.functional.dropout(sdpa(*tensors, dropout_p=0.3), 0.5)

    tensors = qkv(CPU, grad=True)
    assert_same(seeded(selective(layer, [FORWARD]), tensors), seeded(layer, tensors))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_twins_under_a_save_list(device, compiler):
    def twins(*tensors):
        return sdpa(*tensors, dropout_p=0.5), sdpa(*tensors, dropout_p=0.5)

    query, key, _ = qkv(device, 16, 16)
    identity = torch.eye(16).to(query).repeat(2, 4, 1, 1).requires_grad_()
    function = torch.compile(selective(twins, [FLASH], preserve_rng_state=False), backend=compiler, fullgraph=True)
    with attnmux.record() as calls:
        first, second = function(query, key, identity)
        (first + second).sum().backward()
    assert calls.total() == 2 and not torch.equal(first != 0, second != 0)
    # With V = I the output is the dropped probabilities, whose column sums are the gradient of V.
    assert_same([identity.grad[..., 0]], [(first + second).sum(-2)])


@pytest.mark.gpu
def test_graph_replays_under_a_save_list_draw_new_masks():
    query, key, _ = qkv(torch.device("cuda"), 16, 16)
    function = selective(functools.partial(sdpa, dropout_p=0.5), [FLASH], preserve_rng_state=False)

    def step():
        identity = torch.eye(16, dtype=query.dtype, device="cuda").repeat(2, 4, 1, 1).requires_grad_()
        out = function(query, key, identity)
        return out.detach(), torch.autograd.grad(out.sum(), identity)[0]

    stream, graph, masks = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out, grad = step()
    for _ in range(2):
        graph.replay()
        assert_same([grad[..., 0]], [out.sum(-2)])
        masks.append(out != 0)
    assert not torch.equal(*masks)


def torchs_causal(query, key, value):
    return torch.nn.functional.scaled_dot_product_attention(query * 2, key, value, is_causal=True).sin()


def runs_of(function, tensors):
    with attnmux.activate(), attnmux.record() as calls:
        actual = with_gradients(function, tensors)
    assert_same(actual, with_gradients(torchs_causal, tensors))
    return calls.total()


@pytest.mark.parametrize("op", TORCHS_OPS, ids=str)
def test_a_list_with_any_of_torchs_ops_saves_attention(device, op):
    assert runs_of(selective(torchs_causal, [aten.mm.default, op]), qkv(device, grad=True)) == 1


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("saves", [True, False])
def test_a_policy_function_that_reads_the_arguments(device, compiler, saves):
    def policy(context, op, *args, **kwargs):
        is_causal_flash = op is FLASH and args[4]
        return CheckpointPolicy.MUST_SAVE if is_causal_flash and saves else CheckpointPolicy.PREFER_RECOMPUTE

    function = selective(torchs_causal, policy)
    function = function if compiler is None else torch.compile(function, backend=compiler, fullgraph=True)
    assert runs_of(function, qkv(device, grad=True)) == (1 if saves else 2)


def test_a_policy_that_names_our_op_has_the_last_word():
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_RECOMPUTE if op is FORWARD else op is FLASH

    assert runs_of(selective(torchs_causal, policy), qkv(CPU, grad=True)) == 2


def test_the_rewriters_calls_are_saved_too():
    from attnmux.integrations import rewriter

    def by_hand(query, key, value):
        return ((query @ key.mT).softmax(-1) @ value).sin()

    tensors = randn(CPU, *[(2, 9, 8)] * 3, grad=True)
    with attnmux.record() as calls:
        actual = with_gradients(
            torch.compile(selective(by_hand, [FLASH]), backend=rewriter.Backend("aot_eager")), tensors
        )
    assert_same(actual, with_gradients(by_hand, tensors))
    assert calls.total() == 1


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_program_saved_by_an_earlier_version_trains_as_it_did(checkpointed):
    files = {"results": ""}
    module = torch.export.load(SAVED_PROGRAM, extra_files=files).module()
    if checkpointed:
        module.forward = selective(module.forward, [FORWARD], preserve_rng_state=False)
    expected = [torch.tensor(each) for each in ast.literal_eval(files["results"])]
    assert_same(saved_program.train(module), expected)
    assert_same(saved_program.train(saved_program.Model()), expected)
