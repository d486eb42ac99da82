"""The interfaces of FlashAttention-3 and -4."""

import inspect

import pytest
import torch
from flash_checks import CPU, HK, D, H, assert_near, formula, int32, maybe_compiled, randn
from model_checks import served

from attnmux.compat.flash_attn import cute, hopper

OPTIONS = {"softmax_scale": 0.2, "causal": True, "window_size": (4, 0), "softcap": 2.0}
WITH_LSE = {hopper: {"return_attn_probs": True}, cute: {"return_lse": True}}
BOTH = pytest.mark.parametrize("module", [hopper, cute], ids=["3", "4"])


def check(result, sequences, **options):
    """`sequences` has each one's q, k and v. Results may be dense or packed. No key gives an LSE of -inf."""
    outs, lses = zip(*[formula(*each, **options) for each in sequences], strict=True)
    out, lse = result[:2]
    assert_near(out.flatten(0, -3), torch.cat(outs), out)
    lse, expected = lse.movedim(-2, 0).flatten(1), torch.cat(lses, 1)
    assert torch.equal(lse == -torch.inf, expected == torch.inf)
    assert_near(lse.nan_to_num(neginf=0), expected.nan_to_num(posinf=0), out)


@BOTH
@pytest.mark.parametrize("compiles", [False, True])
def test_dense(module, compiles, device):
    tensors = randn(device, (2, 9, H, D), (2, 7, HK, D), (2, 7, HK, D))
    with served(1, device):
        result = maybe_compiled(module.flash_attn_func, compiles)(*tensors, **OPTIONS, **WITH_LSE[module])
    assert len(result) == 2
    check(result, zip(*tensors, strict=True), **OPTIONS)


@BOTH
@pytest.mark.parametrize("used", [None, [2, 6]])
def test_packed(module, used, device):
    q, k, v = randn(device, (7, H, D), (12, HK, D), (12, HK, D))
    sizes = {"cu_seqlens_q": int32(device, [0, 3, 7]), "cu_seqlens_k": int32(device, [0, 5, 12])}
    sizes |= {"max_seqlen_q": 4, "max_seqlen_k": None, "seqused_k": used and int32(device, used)}
    result = module.flash_attn_varlen_func(q, k, v, **sizes, **OPTIONS, **WITH_LSE[module])
    keys = [slice(first, first + count) for first, count in zip((0, 5), used or (5, 7), strict=True)]
    check(result, [(rows, k[each], v[each]) for rows, each in zip(q.split([3, 4]), keys, strict=True)], **OPTIONS)


@pytest.mark.parametrize("kv_heads", [H, HK])
def test_stacked_heads(kv_heads):
    tensors = randn(CPU, (2, 6, H, D), (2, 6, kv_heads, D), (2, 6, kv_heads, D))
    qkv = torch.stack(tensors, 2) if kv_heads == H else torch.cat(tensors, 2)
    result = hopper.flash_attn_qkvpacked_func(qkv, **OPTIONS, num_heads_q=H, return_attn_probs=True)
    check(result, zip(*tensors, strict=True), **OPTIONS)
    with pytest.raises(ValueError, match="needs num_heads_q"):
        hopper.flash_attn_qkvpacked_func(torch.cat(tensors, 2))


@pytest.mark.parametrize("kind", ["dense", "stacked", "packed", "cached"])
def test_fp8_tensors_with_descales(kind, device):
    q, k, v = (each.to(torch.float8_e4m3fn) for each in randn(device, (2, 6, H, D), (2, 6, HK, D), (2, 6, HK, D)))
    scales = torch.linspace(0.3, 1.7, 3 * 2 * HK, device=device).view(3, 2, HK)
    options = OPTIONS | dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    if kind == "dense":
        result = hopper.flash_attn_func(q, k, v, **options, return_attn_probs=True)
    elif kind == "stacked":
        qkv = torch.cat((q, k, v), 2)
        result = hopper.flash_attn_qkvpacked_func(qkv, **options, num_heads_q=H, return_attn_probs=True)
    elif kind == "packed":
        tokens, offsets = (each.flatten(0, 1) for each in (q, k, v)), int32(device, [0, 6, 12])
        result = hopper.flash_attn_varlen_func(*tokens, offsets, offsets, 6, 6, **options, return_attn_probs=True)
    else:
        result = hopper.flash_attn_with_kvcache(q, k, v, **options, num_splits=2, return_softmax_lse=True)
    assert result[0].dtype == torch.bfloat16
    true = [
        tensor.float() * scale.repeat_interleave(tensor.shape[2] // HK, 1)[:, None, :, None]
        for tensor, scale in zip((q, k, v), scales, strict=True)
    ]
    check(result, zip(*true, strict=True), **OPTIONS)


def test_descales_are_never_ignored():
    q, k, v, *caches = randn(CPU, (1, 1, H, D), (1, 1, HK, D), (1, 1, HK, D), (1, 4, HK, D), (1, 4, HK, D))
    with pytest.raises(TypeError, match=r"go with a query of dtype torch\.float8_e4m3fn"):
        hopper.flash_attn_func(q, k, v, k_descale=torch.ones(1, HK))
    with pytest.raises(NotImplementedError, match="descales with new keys"):
        hopper.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=1, k_descale=torch.ones(1, HK))


def test_a_mixed_batch_is_appended_and_read_in_place(device):
    q, k, v, *caches = randn(device, (4, H, D), (4, HK, D), (4, HK, D), (6, 4, HK, D), (6, 4, HK, D))
    table, offsets, past = int32(device, [[5, 1, 3], [0, 4, 2]]), int32(device, [0, 1, 4]), int32(device, [9, 3])
    sequences = [
        (
            q[new],
            *[
                torch.cat((cache[pages].flatten(0, 1)[:length], x[new]))
                for cache, x in zip(caches, (k, v), strict=True)
            ],
        )
        for new, pages, length in ((slice(1), table[0], 9), (slice(1, 4), table[1], 3))
    ]
    where = {"page_table": table, "cu_seqlens_q": offsets, "max_seqlen_q": 3}
    plan = hopper.get_scheduler_metadata(2, 3, 12, H, HK, D, past, page_size=4)
    result = hopper.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=past, cu_seqlens_k_new=offsets, scheduler_metadata=plan,
        return_softmax_lse=True, **where, **OPTIONS,
    )  # fmt: skip
    check(result, sequences, **OPTIONS)
    lengths = past + offsets.diff()
    again = hopper.flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths, **where, **OPTIONS)
    assert torch.equal(again, result[0])
    check(
        cute.flash_attn_varlen_func(q, *caches, seqused_k=lengths, return_lse=True, **where, **OPTIONS),
        sequences,
        **OPTIONS,
    )


def test_the_private_forward_appends():
    q, k, v, *caches = randn(CPU, (1, 2, H, D), (1, 2, HK, D), (1, 2, HK, D), (2, 8, HK, D), (2, 8, HK, D))
    seen = [torch.cat((cache[1, :3], new[0])) for cache, new in zip(caches, (k, v), strict=True)]
    where = {"seqused_k": int32(CPU, [3]), "kv_batch_idx": int32(CPU, [1])}
    check(hopper._flash_attn_forward(q, *caches, k, v, causal=True, **where), [(q[0], *seen)], causal=True)


def test_the_passes_of_two_halves_combine(device):
    """As a ring uses them: each half's backward gets the whole result."""
    q, k, v, grad_out = randn(device, (2, 5, H, D), (2, 8, HK, D), (2, 8, HK, D), (2, 5, H, D))
    halves = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    outs, lses, _, _ = zip(*[hopper._flash_attn_forward(q, *half) for half in halves], strict=True)
    out, lse = hopper.flash_attn_combine(torch.stack(outs).float(), torch.stack(lses).mT, out_dtype=q.dtype)
    check((out, lse.mT), zip(q, k, v, strict=True))
    dq, dk, dv = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for half, *targets in zip(halves, dq, dk.chunk(2, 1), dv.chunk(2, 1), strict=True):
        hopper._flash_attn_backward(
            grad_out, q, *half, out, lse.mT, **dict(zip(("dq", "dk", "dv"), targets, strict=True))
        )
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    exact = torch.stack([formula(*each)[0] for each in zip(*leaves, strict=True)])
    for actual, wanted in zip((dq.sum(0), dk, dv), torch.autograd.grad(exact, leaves, grad_out.double()), strict=True):
        assert_near(actual, wanted, q)


def test_a_sink_and_when_the_lse_comes():
    q, k, v, sink = randn(CPU, (1, 5, H, D), (1, 5, HK, D), (1, 5, HK, D), (H,))
    assert cute.flash_attn_func(q, k, v, learnable_sink=sink)[1] is None
    out, lse = cute.flash_attn_func(q, k, v, learnable_sink=sink.requires_grad_())
    plain, plain_lse = formula(q[0], k[0], v[0])
    expected = plain * (plain_lse - sink[:, None]).sigmoid().T[..., None]
    assert_near(out[0], expected, q)
    assert_near(lse[0], plain_lse.logaddexp(sink[:, None].double()), q)
    assert_near(*[torch.autograd.grad(each.sum(), sink)[0] for each in (out, expected)], q)


@pytest.mark.parametrize(
    "window, causal, meaning", [((None, 1), False, (-1, 1)), ((-1, -1), True, (-1, -1)), ((2, None), True, (2, 0))]
)
def test_windows_of_the_fourth(window, causal, meaning):
    tensors = randn(CPU, (1, 6, H, D), (1, 6, HK, D), (1, 6, HK, D))
    result = cute.flash_attn_func(*tensors, causal=causal, window_size=window, return_lse=True)
    check(result, zip(*tensors, strict=True), causal=causal, window_size=meaning)


LACKED = [
    "qv",
    "attention_chunk",
    "seqused_q",
    "rotary_seqlens",
    "seqlens_rotary",
]
LACKED += [
    "gather_kv_indices",
    "score_mod",
    "score_mod_bwd",
    "mask_mod",
    "block_sparse_tensors",
    "sequed_q",
    "sequed_k",
]
LACKED += ["block_sparse_tensors_bwd"]


@BOTH
def test_what_attnmux_lacks_is_never_ignored(module):
    q, refused = torch.zeros(1, 4, H, D), 0
    for name, function in vars(module).items():
        parameters = inspect.signature(function).parameters if name.lstrip("_").startswith("flash_attn_") else {}
        required = [q for each in parameters.values() if each.default is each.empty]
        for lacked in parameters.keys() & LACKED:
            with pytest.raises(NotImplementedError, match=f"does not support {lacked}$"):
                function(*required, **{lacked: 2})
            refused += 1
    assert refused >= 14


def test_a_window_off_the_diagonal_is_refused():
    with pytest.raises(NotImplementedError, match="leaves out the diagonal"):
        cute.flash_attn_func(*torch.zeros(3, 1, 4, H, D), window_size=(3, -1))
