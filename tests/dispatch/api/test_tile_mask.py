"""Making a TileMask, and passing one wherever a call takes attn_mask."""

import io
import random

import pytest
import torch
from mask_mods import DRAWS
from stand_ins import StandIn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils.checkpoint import checkpoint

import attnmux
from attnmux import TileMask, prepare_mask
from attnmux import scaled_dot_product_attention as attend
from attnmux.dispatch.planning import whole_masks
from attnmux.problem import Feature

in_every_form = pytest.mark.parametrize("form", DRAWS)


def documents(length, size, device="cpu"):
    query = torch.arange(length, device=device)[:, None]
    return TileMask.from_intervals(query // size * size, query + 1, length)


def qkv(*shape):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).requires_grad_()


@in_every_form
@pytest.mark.parametrize("seed", range(12))
def test_it_stands_for_its_dense_mask(device, form, seed):
    generator = random.Random(seed)
    lengths = [generator.choice([1, 2, 127, 128, 129, 256, 300, 517]) for _ in range(2)]
    mask, dense = DRAWS[form](generator, (2, 3, *lengths), device)
    assert mask.device.type == device.type
    assert torch.equal(mask.to_dense().expand(dense.shape), dense)


@pytest.mark.parametrize("shape", [(), (5,), (0, 7), (0, 7, 9), (2, 1, 1, 9), (2, 3, 2, 130, 9)])
def test_a_tensor_of_any_rank(shape):
    dense = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5
    assert torch.equal(prepare_mask(dense).to_dense(), torch.atleast_2d(dense))


def test_equal_tiles_are_stored_once_and_an_expanded_axis_too():
    window = torch.ones(4096, 4096, dtype=torch.bool).tril().triu(-300)
    mask = prepare_mask(window.expand(8, 16, -1, -1))
    assert mask.shape == (1, 1, 4096, 4096)
    assert mask.nbytes == 32 * 32 * 4 + (2 + 3) * 128 * 128 // 8


def test_a_million_tokens_of_intervals_take_16_mib():
    assert documents(2**20, 5000).nbytes == 16 * 2**20


def test_mask_mod_is_asked_only_about_partial_tiles():
    seen = torch.ones(512, 512, dtype=torch.bool).tril()
    blocks = create_block_mask(lambda b, h, q, k: seen[q, k], None, None, 512, 512, "cpu")
    expected = seen.clone()
    seen[128:, :128], seen[:128, 128:] = False, True
    assert torch.equal(prepare_mask(blocks).to_dense()[0, 0], expected)


def test_lists_alone_make_a_mask():
    counts, indices = torch.tensor([[[2, 0, 1]]]), torch.tensor([[[[2, 0, -7], [99, 99, 99], [1, 1, 1]]]])
    blocks = BlockMask.from_kv_blocks(counts.int(), indices.int(), BLOCK_SIZE=50, compute_q_blocks=False)
    grid = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0]], dtype=torch.bool)
    assert torch.equal(prepare_mask(blocks).to_dense()[0, 0], grid.repeat_interleave(50, 0).repeat_interleave(50, 1))
    blocks.kv_num_blocks[..., 1] = 1
    with pytest.raises(ValueError, match="lists a block of keys outside its 3"):
        prepare_mask(blocks)


@pytest.mark.parametrize("queries", [1, 200])
def test_it_is_a_snapshot(queries):
    dense, starts = torch.ones(queries, 200, dtype=torch.bool).triu(9), torch.full((queries, 2), 9, dtype=torch.int32)
    masks = prepare_mask(dense), TileMask.from_intervals(starts, starts + 5, 200)
    before = [mask.to_dense() for mask in masks]
    dense.fill_(False), starts.zero_()
    assert all(torch.equal(mask.to_dense(), old) for mask, old in zip(masks, before, strict=True))


INDEX = torch.zeros(4, 1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: prepare_mask(torch.zeros(4, 4)), TypeError, "mask must have dtype torch.bool, got torch.float32"),
        (lambda: prepare_mask(lambda b, h, q, k: q > k), TypeError, "a bool tensor or a BlockMask, got function"),
        (lambda: TileMask.from_intervals(INDEX.float(), INDEX, 4), TypeError, "starts must have dtype"),
        (lambda: TileMask.from_intervals(INDEX[:, 0], INDEX[:, 0], 4), ValueError, r"queries, 1 or 2\), got \(4,\)"),
        (lambda: TileMask.from_intervals(INDEX.expand(4, 3), INDEX, 4), ValueError, r"1 or 2\), got \(4, 3\)"),
        (lambda: TileMask.from_intervals(INDEX, INDEX[:3], 4), ValueError, "ends must have the shape of starts"),
        (lambda: TileMask.from_intervals(INDEX, INDEX.to("meta"), 4), ValueError, "ends must be on the device"),
        (lambda: TileMask.from_intervals(INDEX, INDEX, -1), ValueError, "num_keys must be at least 0"),
        (lambda: TileMask.from_intervals(INDEX, INDEX, 2**31), ValueError, r"num_keys must be below 2\^31"),
    ],
)
def test_a_bad_mask_is_named(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize("prepare", [lambda mask: mask, lambda mask: prepare_mask(mask.to_dense())])
def test_a_mask_that_does_not_fit_is_named_even_after_one_that_does(prepare):
    mask, (query, key, value) = prepare(documents(20, 7)), qkv(2, 2, 20, 8)
    attend(query, key, value, mask)
    with pytest.raises(ValueError, match=r"for lengths \(20, 20\), but the call has \(20, 19\)"):
        attend(query, key[:, :, 1:], value[:, :, 1:], mask)
    with pytest.raises(ValueError, match="attn_mask must be on query's device, cpu, got meta"):
        attend(query, key, value, mask.to("meta"))
    index = torch.arange(60).view(3, 20, 1)
    with pytest.raises(ValueError, match=r"attn_mask must broadcast to .* \(2, 2, 20, 20\), got shape \(3, 20, 20\)"):
        attend(query, key, value, prepare(TileMask.from_intervals(index * 0, index, 20)))


def test_calls_that_take_no_mask_refuse_it():
    mask, offsets = documents(20, 7), torch.tensor([0, 20])
    attnmux.attention_forward(*qkv(20, 2, 8), cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    with pytest.raises(ValueError, match="packed sequences take no attn_mask"):
        attnmux.attention_forward(*qkv(20, 2, 8), mask, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    jagged = torch.nested.nested_tensor_from_jagged(torch.zeros(20, 2, 8), offsets).transpose(1, 2)
    with pytest.raises(ValueError, match="jagged nested tensors take no attn_mask"):
        attend(jagged, jagged, jagged, mask)


def test_only_backends_that_read_it_accept_it():
    explanation = attnmux.explain(*qkv(1, 2, 20, 8), documents(20, 7))
    assert explanation.backend == "math"
    assert all("does not support a TileMask" in explanation.refusals[name] for name in ("torch", "cudnn", "aotriton"))


def gradient(tensors, function):
    return torch.autograd.grad(function(*tensors).square().sum(), tensors)[0]


def explicit(tensors, mask):
    out, _, state = attnmux.attention_forward(*tensors, mask)
    return torch.stack(attnmux.attention_backward(2 * out, *tensors, out, state, mask))


def second_derivative(tensors, mask):
    (first,) = torch.autograd.grad(attend(*tensors, mask).square().sum(), tensors, create_graph=True)
    return torch.autograd.grad(first.square().sum(), tensors)[0]


WAYS = {
    "autograd": lambda tensors, mask: gradient(tensors, lambda *qkv: attend(*qkv, mask)),
    "explicit": explicit,
    "second derivative": second_derivative,
    "checkpoint": lambda tensors, mask: gradient(
        tensors, lambda *qkv: checkpoint(attend, *qkv, mask, use_reentrant=False)
    ),
    "vmap": lambda tensors, mask: torch.vmap(lambda x: attend(*x, mask))(torch.stack((tensors, 2 * tensors))),
    "more batch axes": lambda tensors, mask: attend(*torch.stack((tensors, 2 * tensors), 1), mask),
}


@in_every_form
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_call_takes_it(form, way):
    tensors, (mask, dense) = qkv(2, 2, 140, 8), DRAWS[form](random.Random(3), (2, 2, 140, 140), "cpu")
    with attnmux.backends.sdpa_kernel("math"):
        torch.testing.assert_close(WAYS[way](tensors, mask), WAYS[way](tensors, dense))


def test_a_mask_made_in_inference_mode_serves_training():
    with torch.inference_mode():
        masks = documents(20, 7), prepare_mask(documents(20, 7).to_dense())
    first, second = (WAYS["autograd"](qkv(1, 2, 20, 8), mask) for mask in masks)
    assert torch.equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("is_made_inside", [False, True])
def test_one_compiled_graph_serves_every_length(is_made_inside):
    def model(tensors, mask):
        return attend(*tensors, mask or documents(tensors.shape[-2], 50))

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (520, 700, 900):
        tensors, dense = qkv(2, 3, length, 8), documents(length, 50).to_dense()
        with torch.compiler.set_stance("default" if length == 520 else "fail_on_recompile"):
            out = compiled(tensors, None if is_made_inside else prepare_mask(dense))
        (grad,) = torch.autograd.grad(out.square().sum(), tensors)
        torch.testing.assert_close(grad, WAYS["autograd"](tensors, dense))


@pytest.mark.slow
def test_an_exported_program_takes_one():
    class Model(torch.nn.Module):
        def forward(self, tensors, mask):
            return attend(*tensors, mask)

    tensors, file = qkv(1, 2, 140, 8).detach(), io.BytesIO()
    program = torch.export.export(Model(), (tensors, documents(140, 50)))
    program.example_inputs = None
    torch.export.save(program, file)
    other = documents(140, 33)
    assert torch.equal(torch.export.load(file).module()(tensors, other), attend(*tensors, other))


def test_it_is_saved_and_moved_as_a_tensor_is(tmp_path):
    dense = torch.ones(130, 140, dtype=torch.bool).tril()
    torch.save(attnmux.prepare_mask(dense), tmp_path / "mask.pt")
    mask = torch.load(tmp_path / "mask.pt", weights_only=True)
    assert torch.equal(mask.to("cpu", non_blocking=True).to_dense(), dense)
    with pytest.raises(TypeError, match=r"device must be a torch\.device, a name or an index, got dtype"):
        mask.to(torch.float16)


class OnlyBoolMasks(StandIn):
    def __init__(self, name):
        super().__init__(name, refuses=lambda problem: Feature.TILE_MASK in problem.features or problem.large_mask)

    def forward(self, call, query, key, value, extras, *rest):
        assert extras.tile_mask is None and extras.attn_mask.dtype == torch.bool
        return super().forward(call, query, key, value, extras, *rest)


@in_every_form
@pytest.mark.parametrize("names", [None, "aotriton"])
def test_a_gpu_call_takes_the_bool_mask_sooner_than_math(pretend, monkeypatch, form, names):
    backend = OnlyBoolMasks("aotriton")
    pretend("sm_90", backend)
    monkeypatch.setattr(whole_masks, "_SCORES_AT_ONCE", 20_000)
    (mask, dense), tensors = DRAWS[form](random.Random(3), (2, 3, 300, 300), "cpu"), qkv(2, 3, 300, 8)
    with attnmux.record() as calls:
        out, expected = attend(*tensors, mask, backend=names), attend(*tensors, dense)
    assert calls == {attnmux.explain(*tensors, mask).backend: 2} == {"aotriton": 2}
    assert torch.equal(out, expected)
    assert torch.equal(*[torch.autograd.grad(each.square().sum(), tensors)[0] for each in (out, expected)])
    assert backend.runs["backward"] == 2


def test_the_bool_mask_is_not_written_out_for_math_or_past_a_backends_limit(pretend):
    pretend("sm_90", OnlyBoolMasks("aotriton"))
    for length, names, served in ((256, "aotriton", "aotriton"), (2**16, None, "math"), (256, "math", "math")):
        tensors = [torch.zeros(1, 1, length, 8)] * 3
        assert attnmux.explain(*tensors, documents(length, 64), backend=names).backend == served
