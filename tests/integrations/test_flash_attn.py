"""attnmux.compat.flash_attn against flash-attn's conventions, written out in float64."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import sys

import pytest
import torch
from model_checks import check_model, model_dtype, served
from tiny_models import LAYERS, build, hidden_states, tokens, use

import attnmux
from attnmux.compat import flash_attn as fa
from attnmux.compat.flash_attn import bert_padding

CPU = torch.device("cpu")
H, HK, D = 4, 2, 64
# After the tensors, and in flash-attn's order: dropout_p, softmax_scale, causal, window_size, softcap.
TAILS = [(), (0.0, 0.2, True), (0.0, None, False, (3, 1)), (0.0, 0.3, True, (4, -1), 2.0)]


def randn(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, model_dtype(device)) for shape in shapes]


def int32(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def formula(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, slopes=None):
    """One sequence, (tokens, heads, dim). Returns the output and the LSE, (heads, tokens)."""
    k, v = (tensor.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (softmax_scale or D**-0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    ahead = (torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]).to(q.device)
    scores = scores if slopes is None else scores - slopes[:, None, None] * ahead.abs()
    left, right = (torch.inf if side < 0 else side for side in window_size)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    no_key = hidden.all(-1)
    scores = scores.masked_fill(hidden & ~no_key[:, None], -torch.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v) * ~no_key[:, None, None]
    return out, scores.logsumexp(-1).masked_fill(no_key, torch.inf)


def assert_near(actual, expected, inputs):
    size = expected.nan_to_num(posinf=0).abs().max().item()
    tolerance = 2e-5 if inputs.dtype == torch.float32 else 2**-6
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * size)


def assert_same_with_gradients(result, expected, leaves):
    out, lse, probabilities = result
    assert out.is_contiguous() and lse.dtype == torch.float32 and probabilities.numel() == 0
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    ours, exact = (torch.autograd.grad(each, leaves, weights.to(each.dtype)) for each in (out, expected[0]))
    for actual, wanted in zip((out, lse, *ours), (*expected, *exact), strict=True):
        assert_near(actual, wanted, out)


def maybe_compiled(function, compiles):
    return torch.compile(function, backend="aot_eager", fullgraph=True) if compiles else function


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


def rotated(tensor, positions, angles, interleaved):
    """Each pair as a complex number, turned by its position's angle."""
    pairs = angles[0].shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    result = tensor.double().clone()
    turn = torch.complex(*[table.double()[positions, None] for table in angles])
    turned = torch.complex(result[..., first], result[..., second]) * turn
    result[..., first], result[..., second] = turned.real, turned.imag
    return result.to(tensor.dtype)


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


def test_wrong_layouts_are_named():
    q = torch.zeros(2, 5, H, D)
    with pytest.raises(ValueError, match=r"qkv must have shape \(batch, tokens, 3, heads, head dim\)"):
        fa.flash_attn_qkvpacked_func(torch.stack((q, q), 2))
    with pytest.raises(ValueError, match=r"k must have shape \(batch, tokens, heads, head dim\)"):
        fa.flash_attn_func(q, q[0], q)
    with pytest.raises(ValueError, match="one batch size"):
        fa.flash_attn_func(q, q[:1], q[:1])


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


@pytest.fixture
def installed(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        monkeypatch.delitem(sys.modules, name)
    fa.install()
    yield
    fa.uninstall()


def test_install_and_uninstall(installed, monkeypatch):
    import flash_attn.bert_padding
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    fa.install()
    assert flash_attn.flash_attn_func is fa.flash_attn_func and flash_attn_varlen_func is fa.flash_attn_varlen_func
    assert flash_attn.bert_padding.unpad_input is bert_padding.unpad_input
    assert importlib.util.find_spec("flash_attn").name == "flash_attn" and flash_attn.__version__ == "2.8.4"
    assert importlib.metadata.version("flash-attn") == "2.8.4+attnmux"
    assert "flash_attn" in importlib.metadata.packages_distributions()["flash_attn"]
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.layers"):
        importlib.import_module("flash_attn.layers.rotary")
    fa.uninstall()
    assert "flash_attn" not in sys.modules and fa.bert_padding.__name__.startswith("attnmux.")
    monkeypatch.setitem(sys.modules, "flash_attn", attnmux)
    with pytest.raises(RuntimeError, match="imported already"):
        fa.install()


def test_transformers_own_flash_path(installed, monkeypatch, device):
    """Its unpadding, its windows and its choice of arguments, on our functions."""
    utilities = pytest.importorskip("transformers.modeling_flash_attention_utils")
    monkeypatch.setattr(utilities, "is_flash_attn_2_available", lambda *_: True)  # it asks for a GPU, and remembers
    monkeypatch.setattr(utilities, "_loaded_implementation", None)
    inputs = tokens(device)

    def by_flash(model):
        with served(LAYERS, device):
            return hidden_states(use(model, "flash_attention_2"), inputs)

    check_model(build("gemma2"), lambda model: hidden_states(use(model, "eager"), inputs), by_flash, device)


def test_the_other_padding_helpers_compile_whole():
    def round_trip(hidden, in_length):
        packed, indices, offsets, _ = bert_padding.unpad_input_for_concatenated_sequences(hidden, in_length)
        rows, _ = bert_padding.index_first_axis_residual(hidden.flatten(0, 1), indices)
        return bert_padding.index_put_first_axis(packed + rows, indices, 8), offsets

    out, offsets = maybe_compiled(round_trip, True)(torch.ones(2, 4, 1), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert (out.flatten().tolist(), offsets.tolist()) == ([2, 2, 2, 0, 2, 2, 2, 2], [0, 1, 3, 7])
