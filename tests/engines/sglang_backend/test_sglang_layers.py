"""The backend on SGLang's own pools and layers, under graph capture, held to the accuracy rule."""

import contextlib
import itertools
import math
from types import SimpleNamespace

import pytest
import sglang
import torch
from caches import check_sequence
from recorded_graph import capture
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative import eagle_utils
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from attnmux.integrations.sglang import create_backend

HEADS, KV_HEADS, WIDTH, REQUESTS, CONTEXT = 8, 2, 64, 4, 128
CPU = torch.device("cpu")


@contextlib.contextmanager
def running(device, page_size=1, cache_dtype=torch.bfloat16, algorithm="NONE", settings=None, **options):
    """A model runner of one layer, whose requests hold shuffled pages of a cache that is full of NaN."""
    torch.manual_seed(0)
    with get_context().override_server_args(**settings or {}), torch.inference_mode():
        requests = ReqToTokenPool(REQUESTS, CONTEXT, device.type, False)
        pool = MHATokenToKVPool(REQUESTS * CONTEXT, page_size, cache_dtype, KV_HEADS, WIDTH, 1, device.type, False)
        for entries in pool.get_kv_buffer(0):
            entries[page_size:].view(torch.uint8).fill_(255)
        pages = 1 + torch.randperm(REQUESTS * CONTEXT // page_size).view(REQUESTS, -1, 1)
        requests.req_to_token[1:] = (pages * page_size + torch.arange(page_size)).flatten(1)
        ids = RunnerIds(
            req_to_token=requests.req_to_token, token_to_kv_pool_allocator=None, token_to_kv_pool=pool,
            page_size=page_size, device=device.type,
        )  # fmt: skip
        yield SimpleNamespace(
            model=RadixAttention(HEADS, WIDTH, 0.2, KV_HEADS, 0, **options), req_to_token_pool=requests,
            token_to_kv_pool=pool, runner_ids=ids, page_size=page_size, device=device.type, dtype=torch.bfloat16,
            spec_algorithm=SpeculativeAlgorithm[algorithm], is_draft_worker=False, use_mla_backend=False,
            prefill_aware_swa=False, model_config=SimpleNamespace(is_multimodal=True),
        )  # fmt: skip


def make_batch(runner, mode, spans, rows=None, mask=None):
    """`spans` has the positions of each request's new tokens. Further rows are padded as the graph runner does."""
    device, counts = runner.device, [len(span) for span in spans.values()]
    padding, is_verify = (rows or len(spans)) - len(spans), mode.is_target_verify()
    lengths = torch.tensor([span.start if is_verify else span.stop for span in spans.values()] + [1] * padding)
    slots = [runner.req_to_token_pool.req_to_token[request, span.start : span.stop] for request, span in spans.items()]
    return SimpleNamespace(
        forward_mode=mode, seq_lens=lengths.to(device), seq_lens_cpu=lengths, bidir_blocks=None,
        req_pool_indices=torch.tensor([*spans] + [0] * padding, device=device), out_cache_loc=torch.cat(slots).long(),
        extend_seq_lens=torch.tensor(counts, device=device), extend_seq_lens_cpu=counts,
        extend_prefix_lens_cpu=[span.start for span in spans.values()],
        spec_info=SimpleNamespace(draft_token_num=counts[0], custom_mask=mask),
    )  # fmt: skip


def new_tokens(count, device):
    fused = torch.randn(count, HEADS + 2 * KV_HEADS, WIDTH, dtype=torch.bfloat16, device=device)
    return fused, fused.split([HEADS, KV_HEADS, KV_HEADS], 1)


def random_trees(count, drafts):
    trees = torch.eye(drafts, dtype=torch.bool).repeat(count, 1, 1)
    for tree, node in itertools.product(trees, range(1, drafts)):
        tree[node] |= tree[torch.randint(node, ())]
    return trees


def check(runner, drafts=0, is_full_mask=True, sinks=None, **formula):
    """Prefills in two chunks, then decodes or verifies in a graph that has more rows than there are requests."""
    backend, layer, device = create_backend(runner), runner.model, torch.device(runner.device)
    history = {request: new_tokens(0, device)[0] for request in range(1, REQUESTS + 1)}
    scales = {"k_scale": layer.k_scale_float or 1.0, "v_scale": layer.v_scale_float or 1.0}

    def spans_of(counts):
        return {each: range(len(history[each]), len(history[each]) + count) for each, count in counts.items()}

    def judge(counts, fused, output, trees=None):
        ends = itertools.accumulate(counts.values())
        for row, ((request, count), end) in enumerate(zip(counts.items(), ends, strict=True)):
            history[request] = torch.cat([history[request], fused[end - count : end]])
            query, *entries = history[request].split([HEADS, KV_HEADS, KV_HEADS], 1)
            pairs = zip(entries, scales.values(), strict=True)
            entries = [(each / scale).to(runner.token_to_kv_pool.dtype) for each, scale in pairs]
            tree = {} if trees is None else {"tree_mask": trees[row].to(device)}
            own = output[end - count : end].view(count, HEADS, WIDTH)
            check_sequence(query[-count:], *entries, own, None, scale=0.2, sinks=sinks, **scales, **formula, **tree)

    for counts in ({1: 37, 3: 3}, {2: 9, 1: 40, 3: 1}):
        batch = make_batch(runner, ForwardMode.EXTEND, spans_of(counts))
        fused, (query, key, value) = new_tokens(sum(counts.values()), device)
        backend.init_forward_metadata(batch)
        judge(counts, fused, backend.forward(query.flatten(1), key, value, layer, batch, sinks=sinks))

    mode, queries = (ForwardMode.TARGET_VERIFY, drafts) if drafts else (ForwardMode.DECODE, 1)
    backend.init_cuda_graph_state(REQUESTS, REQUESTS * queries)
    captured = make_batch(runner, mode, {0: range(1, 1 + queries)}, REQUESTS, torch.ones(9, device=device).bool())
    captured.out_cache_loc = torch.zeros(REQUESTS * queries, dtype=torch.int64, device=device)
    fused, (query, key, value) = new_tokens(REQUESTS * queries, device)
    backend.init_forward_metadata_out_graph(captured, in_capture=True)
    graph, output = capture(device, lambda: backend.forward(query, key, value, layer, captured, sinks=sinks))
    for requests in ((3, 1, 2), (2,), (1, 3)):
        counts, trees, mask = dict.fromkeys(requests, queries), None, None
        if runner.spec_algorithm.is_ngram():
            trees = random_trees(len(requests), drafts)
            earlier = [torch.ones(drafts, len(history[each]) * is_full_mask, dtype=torch.bool) for each in requests]
            mask = torch.cat([torch.cat(parts, 1).flatten() for parts in zip(earlier, trees, strict=True)]).to(device)
        batch = make_batch(runner, mode, spans_of(counts), REQUESTS, mask)
        captured.out_cache_loc.zero_()[: len(batch.out_cache_loc)] = batch.out_cache_loc
        fused.normal_()[len(batch.out_cache_loc) :] = math.nan
        backend.init_forward_metadata_out_graph(batch)
        graph.replay()
        judge(counts, fused, output, trees)


@pytest.mark.parametrize("page_size", [1, 16])
def test_window_softcap_and_sinks(device, page_size):
    with running(device, page_size, sliding_window_size=19, logit_cap=3.0) as runner:
        check(runner, sinks=torch.randn(HEADS, device=device) + 3, window=(19, 0), softcap=3.0)


def test_a_scaled_fp8_cache(device):
    with running(device, 16, torch.float8_e4m3fn) as runner:
        runner.model.k_scale_float, runner.model.v_scale_float = 0.5, 4.0
        check(runner)


def test_an_encoder(device):
    with running(device, attn_type=AttentionType.ENCODER_ONLY) as runner:
        check(runner, is_causal=False)


@pytest.mark.parametrize("is_full_mask", [True, False])
def test_trees_in_both_of_sglangs_forms(device, is_full_mask, monkeypatch):
    monkeypatch.setattr(eagle_utils, "_is_cpu", not is_full_mask)
    with running(device, algorithm="NGRAM") as runner:
        check(runner, 5, is_full_mask)


def test_chains_of_drafts_with_a_window(device):
    with running(device, 16, algorithm="EAGLE", sliding_window_size=19) as runner:
        check(runner, 3, window=(19, 0))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"is_cross_attention": True, "use_irope": True}, "cross attention; chunked local attention"),
        ({"attn_type": AttentionType.DECODER_BIDIRECTIONAL}, "bidirectional prompts"),
        ({"algorithm": "NGRAM", "sliding_window_size": 7}, "trees of drafts with a sliding window"),
        ({"algorithm": "DFLASH"}, "speculation by DFLASH"),
        ({"settings": {"enable_deterministic_inference": True}}, "deterministic inference"),
        ({"settings": {"enable_two_batch_overlap": True}}, "two-batch overlap"),
    ],
)
def test_refusals_at_start_up(options, reason):
    with running(CPU, **options) as runner, pytest.raises(ValueError, match=f"does not support {reason}"):
        create_backend(runner)


def test_a_model_whose_images_need_masks():
    with running(CPU) as runner, pytest.raises(ValueError, match="does not support bidirectional images"):
        runner.model.prepare_attn_masks = None
        create_backend(runner)


def test_the_backend_follows_a_pool_that_replaces_its_buffers():
    with running(CPU) as runner:
        backend, batch = create_backend(runner), make_batch(runner, ForwardMode.EXTEND, {1: range(3)})
        for _ in range(2):
            keys = runner.token_to_kv_pool.k_buffer[0] = torch.zeros_like(runner.token_to_kv_pool.k_buffer[0])
            query, key, value = new_tokens(3, CPU)[1]
            backend.init_forward_metadata(batch)
            backend.forward(query, key, value, runner.model, batch)
            assert torch.equal(keys[batch.out_cache_loc], key)


def test_refusals_while_sglang_captures_or_warms_up():
    with running(CPU) as runner:
        backend, batch = create_backend(runner), make_batch(runner, ForwardMode.EXTEND, {1: range(3)})
        with pytest.raises(ValueError, match="prefill graphs, not full"):
            backend.init_forward_metadata_out_graph(batch, in_capture=True)
        with pytest.raises(ValueError, match="does not support score_mod"):
            backend.forward(*new_tokens(3, CPU)[1], runner.model, batch, score_mod=abs)


def test_another_version_of_sglang(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    with pytest.raises(RuntimeError, match=r"supports SGLang 1\.0\.x, but found 1\.1\.0"):
        create_backend(None)
