"""The functions of flash-attn 2."""

import functools
import inspect
import itertools

import pytest
import torch
import torch.utils.checkpoint
from flash_checks import CPU, HK, D, H, assert_near, formula, int32, maybe_compiled, randn, rotated
from model_checks import served
from tiny_models import tokens

import attnmux
from attnmux.compat import flash_attn as fa
from attnmux.compat.flash_attn import bert_padding

# After the tensors, and in flash-attn's order: dropout_p, softmax_scale, causal, window_size, softcap.
TAILS = [(), (0.0, 0.2, True), (0.0, None, False, (3, 1)), (0.0, 0.3, True, (4, -1), 2.0)]


def assert_same_with_gradients(result, expected, leaves):
    out, lse, probabilities = result
    assert out.is_contiguous() and lse.dtype == torch.float32 and probabilities.numel() == 0
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    ours, exact = (torch.autograd.grad(each, leaves, weights.to(each.dtype)) for each in (out, expected[0]))
    for actual, wanted in zip((out, lse, *ours), (*expected, *exact), strict=True):
        assert_near(actual, wanted, out)


def packed_as(packing, q, k, v, axis):
    if packing == "qkvpacked_":
        return (torch.stack((q, k, v), axis),)
    return (q, torch.stack((k, v), axis)) if packing else (q, k, v)


CASES = [(tail, False) for tail in TAILS] + [(TAILS[-1], True)]


@pytest.mark.parametrize("tail, compiles", CASES)
@pytest.mark.parametrize("packing, queries, keys", [("", 9, 20), ("kvpacked_", 20, 9), ("qkvpacked_", 12, 12)])
def test_dense(packing, queries, keys, tail, compiles, device):
    shared = (2, keys, H if packing == "qkvpacked_" else HK, D)
    leaves = [each.requires_grad_() for each in randn(device, (2, queries, H, D), shared, shared)]
    slopes = torch.linspace(0.1, 0.5, 2 * H, device=device).view(2, H) if len(tail) == 5 else None
    function = maybe_compiled(getattr(fa, f"flash_attn_{packing}func"), compiles)
    with served(1, device):
        result = function(*packed_as(packing, *leaves, 2), *tail, alibi_slopes=slopes, return_attn_probs=True)
    rows = [formula(*[each[i] for each in leaves], *tail, slopes=None if slopes is None else slopes[i]) for i in (0, 1)]
    assert_same_with_gradients(result, [*map(torch.stack, zip(*rows, strict=True))], leaves)


@pytest.mark.parametrize("tail, compiles", CASES)
@pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"])
def test_varlen(packing, tail, compiles, device):
    whole = packing == "qkvpacked_"
    query_lengths = [5, 0, 12, 1]
    key_lengths = query_lengths if whole else [9, 3, 4, 7]
    shared = (sum(key_lengths), H if whole else HK, D)
    leaves = [each.requires_grad_() for each in randn(device, (18, H, D), shared, shared)]
    offsets = [int32(device, [0, *itertools.accumulate(lengths)]) for lengths in (query_lengths, key_lengths)]
    sizes = (offsets[0], 12) if whole else (*offsets, 12, int32(device, 9))
    function = maybe_compiled(getattr(fa, f"flash_attn_varlen_{packing}func"), compiles)
    with served(1, device):
        result = function(*packed_as(packing, *leaves, 1), *sizes, *tail, return_attn_probs=True)
    parts = zip(leaves[0].split(query_lengths), *[each.split(key_lengths) for each in leaves[1:]], strict=True)
    outs, lses = zip(*[formula(*part, *tail) for part in parts], strict=True)
    assert_same_with_gradients(result, (torch.cat(outs), torch.cat(lses, 1)), leaves)


def test_varlen_over_pages(device):
    q, k, v = randn(device, (7, H, D), (6, 5, HK, D), (6, 5, HK, D))
    table, offsets = int32(device, [[4, 1, 3], [0, 5, 2]]), [int32(device, each) for each in ([0, 2, 7], [0, 13, 19])]
    with served(1, device):
        out = fa.flash_attn_varlen_func(q, k, v, *offsets, 5, 13, causal=True, block_table=table)
    for queries, pages, length in ((slice(2), table[0], 13), (slice(2, 7), table[1], 6)):
        keys, values = (cache[pages].flatten(0, 1)[:length] for cache in (k, v))
        assert_near(out[queries], formula(q[queries], keys, values, causal=True)[0], q)


def test_dropout_is_the_fourth_argument():
    q = torch.zeros(1, D, H, D)
    weights = fa.flash_attn_func(q, q, torch.eye(D)[None, :, None].expand_as(q), 0.25)
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 48]))


@pytest.mark.parametrize(
    "storage, rotary, options, compiles",
    [
        ("dense", None, {}, False),
        ("dense", "interleaved", {}, False),
        ("dense", "halves", {"window_size": (6, 1)}, False),
        ("indexed", "interleaved", {"causal": True, "softcap": 2.0}, False),
        ("left-padded", "halves", {"causal": True}, False),
        ("left-padded", "interleaved", {"causal": True}, True),
        ("pages of 1", None, {"causal": True, "softmax_scale": 0.2}, False),
        ("pages of 5", "halves", {"causal": True}, False),
        ("pages of 5", "interleaved", {}, False),
    ],
)
def test_kvcache(storage, rotary, options, compiles, device):
    new, lengths, starts, rows = 3, [11, 0, 27], [0, 0, 0], [0, 1, 2]
    q, k, v, *caches = randn(device, (3, new, H, D), *[(3, new, HK, D)] * 2, *[(4, 30, HK, D)] * 2)
    turns = torch.outer(torch.arange(30.0), torch.linspace(0.1, 1, 16)).to(q)
    angles = (turns.cos(), turns.sin()) if rotary else (None, None)
    where, slots = {}, torch.arange(120, device=device).view(4, 30)
    if storage in ("indexed", "left-padded"):
        rows = [3, 0, 2]
        where["cache_batch_idx"] = int32(device, rows)
    if storage == "left-padded":
        starts = [4, 0, 27]
        where["cache_leftpad"] = int32(device, starts)
    if storage.startswith("pages"):
        size = int(storage[-1])
        caches = [cache.view(-1, size, HK, D) for cache in caches]
        table = torch.randperm(120 // size, generator=torch.Generator().manual_seed(0)).view(4, -1).to(device)
        where["block_table"], slots = table[:3].int(), slots.view(-1, size)[table].flatten(1)

    expected_caches, expected = [cache.flatten(0, 1).clone() for cache in caches], []
    for index, (length, start, row) in enumerate(zip(lengths, starts, rows, strict=True)):
        query, key, positions = q[index], k[index], torch.arange(length, length + new)
        if rotary:
            key = rotated(key, positions, angles, rotary == "interleaved")
            query = rotated(query, positions if options else positions[[0] * new], angles, rotary == "interleaved")
        for cache, written in zip(expected_caches, (key, v[index]), strict=True):
            cache[slots[row, positions]] = written
        expected.append(
            formula(query, *[cache[slots[row, start : length + new]] for cache in expected_caches], **options)
        )

    cache_seqlens = int32(device, lengths)
    with served(1, device):
        results = maybe_compiled(fa.flash_attn_with_kvcache, compiles)(
            q, *caches, k, v, *angles, cache_seqlens,
            rotary_interleaved=rotary == "interleaved", return_softmax_lse=True, **where, **options,
        )  # fmt: skip
    assert cache_seqlens.tolist() == lengths
    for actual, wanted in zip(results, zip(*expected, strict=True), strict=True):
        assert_near(actual, torch.stack(wanted), q)
    for actual, wanted in zip(caches, expected_caches, strict=True):
        assert_near(actual.flatten(0, 1), wanted, q)


@pytest.mark.parametrize("length", [None, 7, 0])
def test_kvcache_with_one_length_or_none(length, device):
    q, k, v = randn(device, (1, 1, H, D), (1, 10, HK, D), (1, 10, HK, D))
    out, lse = fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, num_splits=2, return_softmax_lse=True)
    for actual, wanted in zip((out, lse), formula(q[0], k[0, :length], v[0, :length]), strict=True):
        assert_near(actual[0], wanted, q)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"v": None}, "k and v must be given together"),
        ({"cache_seqlens": None}, "k and v need cache_seqlens"),
        ({"cache_seqlens": 10}, "must be between 0 and 10"),
        ({"cache_seqlens": torch.tensor([1])}, r"cache_seqlens must have shape \(batch,\)"),
        ({"q": torch.zeros(2, 1, 3, D)}, "must divide the heads of query"),
        ({"cache_leftpad": torch.tensor([0, 9])}, "between 0 and its sequence's length"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "be a page from 0 to 1"),
        ({"cache_batch_idx": torch.tensor([0, 1]), "block_table": torch.tensor([[0], [1]])}, "does not go with"),
        ({"k": None, "v": None, "rotary_cos": torch.ones(10, 8)}, "need the new k and v"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes must broadcast"),
    ],
)
def test_kvcache_writes_nothing_for_a_bad_call(changes, message):
    caches, new = torch.zeros(2, 2, 10, HK, D), torch.ones(2, 1, HK, D)
    arguments = {"q": torch.ones(2, 1, H, D), "k_cache": caches[0], "v_cache": caches[1], "k": new, "v": new}
    with pytest.raises(ValueError, match=message):
        fa.flash_attn_with_kvcache(**arguments | {"cache_seqlens": 4} | changes)
    assert not caches.any()


def test_kvcache_checks_options_that_only_equal_those_of_an_earlier_call():
    caches, new = torch.zeros(2, 2, 10, HK, D), torch.ones(2, 1, HK, D)
    call = functools.partial(fa.flash_attn_with_kvcache, torch.ones(2, 1, H, D), *caches, new, new)
    call(cache_seqlens=0, window_size=(1, 0))
    with pytest.raises(TypeError, match="each side of window must be an int"):
        call(cache_seqlens=1, window_size=(True, 0))
    assert not caches[:, :, 1:].any()


@pytest.mark.parametrize("changed", ["k", "v", "k_cache", "v_cache"])
def test_kvcache_checks_new_keys_against_each_cache(changed):
    arguments = {"q": torch.ones(2, 1, H, D), "k": torch.ones(2, 1, HK, D), "v": torch.ones(2, 1, HK, D)}
    arguments |= {"k_cache": torch.zeros(2, 10, HK, D), "v_cache": torch.zeros(2, 10, HK, D)}
    fa.flash_attn_with_kvcache(**arguments, cache_seqlens=0)
    with pytest.raises(ValueError, match="must have shape"):
        fa.flash_attn_with_kvcache(**arguments | {changed: arguments[changed][..., :8]}, cache_seqlens=1)
    assert not arguments["k_cache"][:, 1:].any() and not arguments["v_cache"][:, 1:].any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_kvcache_counts_one_new_key(dtype, device):
    q, k, v, *caches = randn(device, (2, 1, H, D), *[(2, 1, HK, D)] * 2, *[(2, 10, HK, D)] * 2)
    lengths = int32(device, [0, 6]).to(dtype)
    out = fa.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
    assert lengths.tolist() == [0, 6] and torch.equal(caches[0][[0, 1], [0, 6]], k[:, 0])
    assert torch.equal(out, fa.flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths + 1))


def test_kvcache_writes_nothing_if_no_backend_takes_the_attention():
    caches, new = torch.zeros(2, 2, 10, HK, D), torch.ones(2, 1, HK, D)
    with attnmux.backends.sdpa_kernel("hopper"), pytest.raises(attnmux.NoBackendError):
        fa.flash_attn_with_kvcache(torch.ones(2, 1, H, D), *caches, new, new, cache_seqlens=4)
    assert not caches.any()


def test_wrong_layouts_are_named():
    q = torch.zeros(2, 5, H, D)
    with pytest.raises(ValueError, match=r"qkv must have shape \(batch, tokens, 3, heads, head dim\)"):
        fa.flash_attn_qkvpacked_func(torch.stack((q, q), 2))
    with pytest.raises(ValueError, match=r"k must have shape \(batch, tokens, heads, head dim\)"):
        fa.flash_attn_func(q, q[0], q)
    with pytest.raises(ValueError, match=r"v must have shape \(batch, tokens, heads, head dim\)"):
        fa.flash_attn_func(q, q, q[:, None])
    with pytest.raises(TypeError, match="q must be a tensor, got NoneType"):
        fa.flash_attn_func(None, q, q)
    with pytest.raises(ValueError, match="one batch size"):
        fa.flash_attn_func(q, q[:1], q[:1])
    with pytest.raises(ValueError, match="q and kv must have one batch size"):
        fa.flash_attn_kvpacked_func(q[:1], torch.stack((q, q), 2))
    with pytest.raises(ValueError, match=r"q must have shape \(batch, tokens, heads, head dim\)"):
        fa.flash_attn_kvpacked_func(q[0], torch.stack((q, q), 2))


def test_parameters_have_flash_attns_names_and_order():
    tail = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    sizes = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    expected = {
        "func": f"q k v {tail}",
        "qkvpacked_func": f"qkv {tail}",
        "kvpacked_func": f"q kv {tail}",
        "varlen_func": f"q k v {sizes} {tail} block_table",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {tail}",
        "varlen_kvpacked_func": f"q kv {sizes} {tail}",
        "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        "block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
        "return_softmax_lse",
    }
    for name, parameters in expected.items():
        assert list(inspect.signature(getattr(fa, f"flash_attn_{name}")).parameters) == parameters.split()


@pytest.mark.parametrize("compiles", [False, True])
def test_unpad_attend_pad(compiles, device):
    def attend(qkv, mask):
        packed, indices, offsets, longest, _ = bert_padding.unpad_input(qkv, mask)
        return bert_padding.pad_input(fa.flash_attn_varlen_qkvpacked_func(packed, offsets, longest), indices, 3, 40)

    mask = tokens(device)["attention_mask"]
    qkv = randn(device, (3, 40, 3, H, D))[0].requires_grad_()
    with served(1, device):
        out = maybe_compiled(attend, compiles)(qkv, mask)
    expected = torch.zeros_like(out, dtype=torch.float64)
    for row, kept in enumerate(mask.bool()):
        expected[row, kept] = formula(*qkv[row, kept].unbind(1))[0]
    assert_near(out, expected, out)
    assert_near(*[torch.autograd.grad(each.sum(), qkv)[0] for each in (out, expected)], out)


def test_padding_helpers():
    hidden = torch.arange(8.0).view(2, 4, 1)
    used, unused = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]]), torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    packed, indices, offsets, longest, lengths = bert_padding.unpad_input(hidden, used, unused)
    assert packed.flatten().tolist() == indices.tolist() == [1, 2, 3, 4]
    assert (offsets.tolist(), offsets.dtype, longest, lengths.tolist()) == ([0, 3, 4], torch.int32, 3, [2, 1])
    in_length = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    packed, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(hidden, in_length)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    assert bert_padding.pad_input(packed, indices, 2, 4).flatten().tolist() == [0, 1, 2, 0, 4, 5, 6, 7]
    rows, residual = bert_padding.index_first_axis_residual(packed, indices[1:3])
    assert rows.tolist() == [[1], [2]] and residual is packed
    with pytest.raises(ValueError, match=r"attention_mask must have shape \(batch, length\) = \(2, 4\)"):
        bert_padding.unpad_input(hidden, used[:, :3])


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_the_separate_passes_equal_autograd(dropout_p):
    q, k, v, grad_out = randn(CPU, (2, 9, H, D), (2, 6, HK, D), (2, 6, HK, D), (2, 9, H, D))
    options = (dropout_p, 0.2, True, -1, -1, 0.0, None)
    torch.manual_seed(0)
    out, lse, _, state = fa.flash_attn_interface._wrapped_flash_attn_forward(q, k, v, *options, False)
    grads = [torch.empty_like(each) for each in (q, k, v)]
    fa.flash_attn_interface._wrapped_flash_attn_backward(grad_out, q, k, v, out, lse, *grads, *options, False, state)
    torch.manual_seed(0)
    expected = fa.flash_attn_func(*[each.requires_grad_() for each in (q, k, v)], dropout_p, 0.2, True)
    for actual, wanted in zip(
        (out, *grads), (expected, *torch.autograd.grad(expected, (q, k, v), grad_out)), strict=True
    ):
        assert_near(actual, wanted, q)


def test_the_other_padding_helpers_compile_whole():
    def round_trip(hidden, in_length):
        packed, indices, offsets, _ = bert_padding.unpad_input_for_concatenated_sequences(hidden, in_length)
        rows, _ = bert_padding.index_first_axis_residual(hidden.flatten(0, 1), indices)
        return bert_padding.index_put_first_axis(packed + rows, indices, 8), offsets

    out, offsets = maybe_compiled(round_trip, True)(torch.ones(2, 4, 1), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert (out.flatten().tolist(), offsets.tolist()) == ([2, 2, 2, 0, 2, 2, 2, 2], [0, 1, 3, 7])


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_the_packed_passes_equal_autograd(dropout_p, device):
    q, k, v, grad_out = randn(device, (9, H, D), (7, HK, D), (7, HK, D), (9, H, D))
    sizes = int32(device, [0, 4, 9]), int32(device, [0, 5, 7]), 5, 5
    options = (dropout_p, 0.2, True, 2, -1, 0.0, None)
    torch.manual_seed(0)
    out, lse, _, state = fa.flash_attn_interface._flash_attn_varlen_forward(q, k, v, *sizes, *options)
    grads = [torch.empty_like(each) for each in (q, k, v)]
    backward = functools.partial(
        fa.flash_attn_interface._flash_attn_varlen_backward, grad_out, q, k, v, out, lse, *grads
    )
    sums = backward(*sizes, *options, False, state)
    assert_near(sums, (grad_out.double() * out).sum(-1).T, q)
    torch.manual_seed(0)
    leaves = [each.requires_grad_() for each in (q, k, v)]
    expected = fa.flash_attn_varlen_func(*leaves, *sizes, dropout_p, 0.2, True, (2, -1), return_attn_probs=True)
    wanted = (*expected[:2], *torch.autograd.grad(expected[0], leaves, grad_out))
    for actual, each in zip((out, lse, *grads), wanted, strict=True):
        assert_near(actual, each, q)
    if dropout_p:
        with pytest.raises(ValueError, match="needs the rng_state"):
            backward(*sizes, *options, False)


@pytest.mark.parametrize("used, skipped", [([4, 3], None), (None, [2, 1]), ([4, 3], [1, 3])])
def test_the_packed_forward_takes_a_part_of_each_sequence(used, skipped, device):
    q, k, v = randn(device, (5, H, D), (11, HK, D), (11, HK, D))
    parts = {name: each and int32(device, each) for name, each in (("seqused_k", used), ("leftpad_k", skipped))}
    sizes = int32(device, [0, 2, 5]), int32(device, [0, 6, 11]), 3, 6
    out, lse, _, _ = fa.flash_attn_interface._flash_attn_varlen_forward(q, k, v, *sizes, 0.0, None, True, **parts)
    for rows, first, end, start in zip((slice(2), slice(2, 5)), (0, 6), used or (6, 5), skipped or (0, 0), strict=True):
        keys = slice(first + start, first + end)
        for actual, wanted in zip(
            (out[rows], lse[:, rows]), formula(q[rows], k[keys], v[keys], causal=True), strict=True
        ):
            assert_near(actual, wanted, q)


@pytest.mark.parametrize("part", [{"seqused_k": [7, 3]}, {"leftpad_k": [0, -1]}])
def test_no_part_reaches_into_another_sequence(part):
    q, k, v = randn(CPU, (5, H, D), (11, HK, D), (11, HK, D))
    sizes, part = (int32(CPU, [0, 2, 5]), int32(CPU, [0, 6, 11]), 3, 6), {n: int32(CPU, x) for n, x in part.items()}
    with pytest.raises(ValueError, match="seq_lens"):
        fa.flash_attn_interface._flash_attn_varlen_forward(q, k, v, *sizes, 0.0, None, True, **part)


@pytest.mark.parametrize("form", ["one tensor", "two tensors", "list"])
def test_numbers_may_come_as_tensors(form, device):
    q, k, v = randn(device, (1, 9, H, D), (1, 9, HK, D), (1, 9, HK, D))
    window = {
        "one tensor": int32(device, [3, -2]),
        "two tensors": (int32(device, 3), int32(device, [-1])),
        "list": [3, -5],
    }
    dropout_p, scale, softcap = torch.tensor([0, 0.25, 2.0], device=device)
    out = fa.flash_attn_func(q, k, v, dropout_p, scale, int32(device, 1), window[form], softcap, deterministic=None)
    assert torch.equal(out, fa.flash_attn_func(q, k, v, 0.0, 0.25, True, (3, -1), 2.0))
    with pytest.raises(TypeError, match="takes no gradient"):
        fa.flash_attn_func(q, k, v, softmax_scale=torch.ones((), requires_grad=True))


STACKED = {
    "qkv": lambda x, offsets: fa.flash_attn_qkvpacked_func(x, causal=True),
    "kv": lambda x, offsets: fa.flash_attn_kvpacked_func(x.detach()[:, :, 0], x, causal=True),
    "packed qkv": lambda x, offsets: fa.flash_attn_varlen_qkvpacked_func(x, offsets, 5),
    "packed kv": lambda x, offsets: fa.flash_attn_varlen_kvpacked_func(x.detach()[:, 0], x, offsets, offsets, 5, 5),
}


def stacked_input(form, device):
    shape = (*((8,) if "packed" in form else (2, 5)), 3 if "qkv" in form else 2, H, D)
    return randn(device, shape)[0].requires_grad_(), int32(device, [0, 3, 8])


@pytest.mark.parametrize("form", STACKED)
def test_a_stacked_gradient_is_not_stacked_again(form, monkeypatch, device):
    x, offsets = stacked_input(form, device)
    expected = torch.func.grad(lambda x: STACKED[form](x, offsets).float().square().sum())(x)
    loss = STACKED[form](x, offsets).float().square().sum()
    stack, axes = torch.stack, []
    monkeypatch.setattr(torch, "stack", lambda parts, *rest: axes.extend(rest) or stack(parts, *rest))
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert -3 not in axes and first.is_contiguous() and first.data_ptr() != second.data_ptr()
    assert_near(first, expected, x)


def test_a_stacked_call_has_second_derivatives_and_checkpoints():
    x = torch.randn(1, 3, 3, 1, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradgradcheck(fa.flash_attn_qkvpacked_func, x, fast_mode=True)
    assert torch.autograd.gradcheck(fa.flash_attn_qkvpacked_func, x, check_batched_grad=True, fast_mode=True)
    again = functools.partial(torch.utils.checkpoint.checkpoint, fa.flash_attn_qkvpacked_func, use_reentrant=False)
    assert torch.autograd.gradcheck(again, x, fast_mode=True)
