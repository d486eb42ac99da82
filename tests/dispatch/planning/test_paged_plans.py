"""Which kernel a paged call launches, and that `explain_paged` and `record` name its backend."""

import pytest
import torch
from caches import Paged, bits, normal
from stand_ins import stub_libraries

import attnmux
from attnmux.dispatch.inputs import values

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture
def launches(pretend, monkeypatch):
    return stub_libraries(pretend, monkeypatch)


def arguments(queries, dtype=BF16, **dims):
    """Two sequences, with 8 heads on one KV head."""
    query = normal(2, queries, 8, dims.get("head_dim", 64), dtype=BF16, device="cpu")
    return query, *Paged("cpu", [70, 90], kv_heads=1, dtype=dtype, **dims).arguments


def launched(launches, *given, **keywords):
    launches.clear()
    explanation = attnmux.explain_paged(*given, **keywords)
    with attnmux.record() as calls:
        attnmux.paged_attention(*given, **keywords)
    ((name, op, _),) = launches
    assert calls == {name: 1} and explanation.backend == name
    return f"{name}.{op}"


@pytest.mark.parametrize(
    ("cache", "keywords", "by_queries"),
    [
        ({}, {}, {1: "cuda.paged_plain", 17: "hopper.prefill_plain", 16: "cuda.paged_plain"}),
        ({"dtype": FP8}, {"k_scale": 0.5}, {8: "cuda.paged", 9: "hopper.prefill"}),
        ({}, {"backend": "cuda"}, {16: "cuda.paged_plain", 17: "cuda.prefill_plain"}),
        ({}, {"backend": "hopper"}, {1: "hopper.prefill_plain"}),
        ({}, {"backend": ["aotriton", "cuda"], "softcap": 9.0}, {1: "cuda.paged", 64: "cuda.prefill"}),
        ({}, {"num_splits": 1}, {1: "hopper.prefill", 64: "hopper.prefill"}),
        ({}, {"num_splits": 2, "backend": "cuda"}, {1: "cuda.prefill"}),
        ({}, {"tree_mask": torch.ones(2, 2, 2, dtype=torch.bool)}, {2: "hopper.prefill"}),
        ({"head_dim": 256}, {}, {1: "cuda.paged_plain"}),
        ({"head_dim": 576, "value_dim": 512}, {}, {1: "hopper.prefill_plain"}),
        ({"value_dim": 264}, {"backend": "cuda"}, {1: "cuda.prefill_plain"}),
    ],
    ids=str,
)
def test_few_rows_take_the_decode_kernel(launches, cache, keywords, by_queries):
    assert {count: launched(launches, *arguments(count, **cache), **keywords) for count in by_queries} == by_queries


def test_packed_queries_take_it_by_their_hint_or_else_by_their_number(launches):
    query, *cache = arguments(2)
    for tokens, hint, expected in [
        (2, None, "cuda.paged_plain"),
        (3, None, "hopper.prefill_plain"),
        (4, 2, "cuda.paged_plain"),
        (4, 3, "hopper.prefill_plain"),
        (3, 2, "cuda.paged_plain"),
    ]:
        keywords = {"cu_seqlens_q": torch.tensor([0, tokens // 2, tokens]), "max_seqlen_q": hint}
        assert launched(launches, query.flatten(0, 1)[:tokens], *cache, **keywords) == expected


def test_refusals_give_the_limits_on_a_cache(launches):
    refusals = attnmux.explain_paged(*arguments(1, head_dim=576)).refusals
    for name in ("hopper", "cuda"):
        assert refusals[name] == ["needs a head dim up to 576 and a value dim up to 512, got 576 and 576"]
    assert "does not support KV caches" in refusals["aotriton"]


def test_every_backend_that_takes_a_paged_call_is_timed_unless_its_bits_are_promised(launches):
    attnmux.backends.benchmark = True
    explanation = attnmux.explain_paged(*arguments(64))
    assert set(explanation.times) == {"hopper", "cuda"}
    assert launched(launches, *arguments(64)).startswith(explanation.backend)
    assert not attnmux.explain_paged(*arguments(64), num_splits=1).times


def test_timing_changes_neither_the_cache_nor_the_result_and_reports_no_fault(pretend, monkeypatch):
    monkeypatch.setattr(values, "checks_values", lambda tensor: False)  # as on a GPU
    given, untouched = arguments(3), arguments(3)
    expected = attnmux.paged_attention(*untouched)
    attnmux.backends.benchmark = True
    assert torch.equal(attnmux.paged_attention(*given), expected)
    assert all(torch.equal(bits(a), bits(b)) for a, b in zip(given, untouched, strict=True))

    *faulty, lengths = arguments(5)  # another kind, so it is timed again
    out = attnmux.paged_attention(*faulty, lengths + torch.tensor([0, 1000], dtype=torch.int32))
    assert out[0].isfinite().all() and out[1].isnan().all()
    with pytest.raises(ValueError, match=r"in an earlier call.*seq_lens\[1\] is 1090"):
        attnmux.paged_attention(*given)
