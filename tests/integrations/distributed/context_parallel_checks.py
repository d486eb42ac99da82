"""Each rank's checks inside torch's `context_parallel`."""

import contextlib
import functools
import itertools

import torch
import torch.distributed as dist
from on_rank import DEVICE, assert_meets_rule, randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options, context_parallel_unshard
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import checkpoint

import attnmux
from attnmux.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache
from attnmux.integrations import rewriter


@contextlib.contextmanager
def torchs_context(buffers, balanced=True, dim=2):
    """Yields what joins the shares again. Its block must not raise: older versions of torch would stay inside."""
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    _cp_options.enable_load_balance = balanced
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[dim] * len(buffers)):
        yield lambda share: context_parallel_unshard(mesh, [share.detach()], [dim])[0]


def compare_in_context(attend, mode=torch.enable_grad, **options):
    rows, keys = (2, 4, 6 * dist.get_world_size(), 32), (2, 2, 6 * dist.get_world_size(), 32)
    whole = dict(zip(("query", "key", "value", "grad_out"), randn(rows, keys, keys, rows), strict=True))
    for balanced in (True, False):
        shares = [tensor.clone() for tensor in whole.values()]
        with torchs_context(shares, balanced) as joined, attnmux.record() as calls:
            leaves = [share.clone().requires_grad_(mode is torch.enable_grad) for share in shares[:3]]
            with mode():
                results = [attend(*leaves, enable_gqa=True, **options)]
            if mode is torch.enable_grad:
                results += torch.autograd.grad(results[0], leaves, shares[3])
            results = dict(zip(("out", "grad_query", "grad_key", "grad_value"), map(joined, results), strict=False))
        assert calls
        assert_meets_rule(results, **whole, **options)


def by_torchs_name(*tensors, **options):
    return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)


def check_context_parallel(rank, ranks):
    attend = attnmux.scaled_dot_product_attention

    def by_flash_attn(*tensors, enable_gqa, is_causal):
        return flash_attn_func(*[each.transpose(1, 2) for each in tensors], causal=is_causal).transpose(1, 2)

    def in_fp8(*tensors):
        return attend(*[each.to(torch.float8_e4m3fn) for each in tensors], k_scale=0.5)

    whole = randn(*[(1, 2, 4 * ranks, 32)] * 3)
    shares = [each.clone() for each in whole]
    with torchs_context(shares) as joined:
        across_ranks = joined(in_fp8(*shares))
    torch.testing.assert_close(across_ranks, in_fp8(*whole), rtol=2**-6, atol=2**-7)
    compare_in_context(attend)
    compare_in_context(attend, is_causal=True, softcap=2.0, scale=0.5)
    compare_in_context(attend, is_causal=True, window=(4, 0))
    sinks, slopes = randn((4,), (4,), dtype=torch.float32)
    compare_in_context(attend, alibi_slopes=slopes.abs(), sinks=sinks)
    compare_in_context(lambda q, *rest, **options: attend(q, *rest, **options, out=q * 0), torch.no_grad)
    compare_in_context(by_flash_attn, is_causal=True)
    compare_in_context(functools.partial(checkpoint, attend, use_reentrant=False), is_causal=True)
    query = randn((1, 4, 6, 32))[0] + rank
    with attnmux.record() as calls:
        attend(query, query, query)
    assert calls.total() == 1  # outside the context again


def check_context_parallel_under_activate(rank, ranks):
    with attnmux.activate():
        for function in (by_torchs_name, imported_earlier):
            compare_in_context(function, is_causal=True)
            compare_in_context(function, torch.inference_mode)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            compare_in_context(by_torchs_name, is_causal=True)


def check_context_parallel_compiled(rank, ranks):
    def direct(query, *others, **options):
        return attnmux.scaled_dot_product_attention(query + 0, *others, **options) + 0

    compiled = torch.compile(direct, backend="aot_eager")
    shapes = (2, 4, 6, 32), (2, 2, 6, 32), (2, 2, 6, 32)
    compiled(*[each.requires_grad_() for each in randn(*shapes)], enable_gqa=True, is_causal=True)  # outside first
    compare_in_context(compiled, is_causal=True)
    with attnmux.activate():
        compare_in_context(torch.compile(by_torchs_name, backend="aot_eager"), is_causal=True)


def check_context_parallel_llama(rank, ranks):
    import transformers

    import attnmux.integrations.transformers  # noqa: F401

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attnmux").double()
    tokens, weight = torch.randint(50, (2, 8 * ranks)), model.model.layers[0].self_attn.k_proj.weight
    whole = model(tokens).logits
    (whole_grad,) = torch.autograd.grad(whole.square().sum(), weight)
    for balanced, use_cache in itertools.product((True, False), repeat=2):
        share, positions = tokens.clone(), torch.arange(8 * ranks).repeat(2, 1)
        with torchs_context([share, positions], balanced, dim=1) as joined:
            logits = model(share, position_ids=positions, use_cache=use_cache).logits
            (grad,) = torch.autograd.grad(logits.square().sum(), weight)
            logits = joined(logits)
        dist.all_reduce(grad)
        for actual, expected in ((logits, whole), (grad, whole_grad)):
            assert (actual - expected).norm() < 1e-5 * expected.norm()  # the model's norms compute in fp32


def check_context_parallel_refusals(rank, ranks):
    attend = attnmux.scaled_dot_product_attention

    class Module(torch.nn.Module):
        forward = staticmethod(lambda query: attend(query, query, query))

    (query,) = randn((1, 3, 4, 32))
    tokens, offsets = query[0].transpose(0, 1), torch.tensor([0, 4], device=DEVICE)
    nested = torch.nested.nested_tensor_from_jagged(tokens, offsets).transpose(1, 2)
    program, mask = torch.export.export(Module(), (query,)).module(), query[..., :4] > 0
    rewritten = torch.compile(lambda x: (x @ x.mT).softmax(-1) @ x, backend=rewriter.Backend("aot_eager"))
    refused = {
        "varlen_attention would see only": lambda: attnmux.varlen_attention(*[tokens] * 3, offsets, offsets, 4, 4),
        "paged_attention would see only": lambda: attnmux.paged_attention(query, query, query, None, offsets[:1] + 3),
        "kvcache would see only": lambda: flash_attn_with_kvcache(query, query, query),
        "jagged tensors would see only": lambda: attend(nested, nested, nested),
        "attention_forward would see only": lambda: attnmux.attention_forward(query, query, query),
        "attnmux::forward would see only": lambda: program(query),
        "by hand would see only": lambda: rewritten(query),
        "takes no attn_mask": lambda: attend(query, query, query, mask if rank == 0 else None),
        "no attn_mask": lambda: attend(query, query, query, attnmux.prepare_mask(mask)),
        "has no return_max_logit": lambda: attend(query, query, query, return_max_logit=True),
        "torch.func transforms": lambda: torch.vmap(attend)(*[query[None]] * 3),
        "to divide the heads": lambda: attend(query, query, query, window=(1, 0)),
        "all ranks must make the same call": lambda: attend(*[query[:, :, : 4 - rank]] * 3),
    }
    errors = {}
    with torchs_context(randn((1, 1, 4 * ranks, 1))):
        for message, call in refused.items():
            try:
                call()
            except (RuntimeError, ValueError) as error:
                errors[message] = str(error)
    assert [message for message in refused if message not in errors.get(message, "")] == [], errors
