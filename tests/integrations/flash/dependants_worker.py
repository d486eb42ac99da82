"""Packages that are built on flash-attn, as they are published, on two ranks. test_flash_dependants.py starts it."""

import itertools
import sys

import torch
import torch.distributed as dist
from flash_checks import HK, D, H, formula

import attnmux
import attnmux.compat.flash_attn

RANKS, TOKENS, LENGTHS = 2, 24, [8, 16]
# Each layout gives a rank its tokens of one sequence.
LAYOUTS = {
    "ring": lambda tokens, rank: tokens.chunk(RANKS)[rank],
    "zigzag_ring": lambda tokens, rank: torch.cat([tokens.chunk(2 * RANKS)[i] for i in (rank, -1 - rank)]),
    "stripe": lambda tokens, rank: tokens[rank::RANKS],
}


def check(attend, own, lengths=(TOKENS,), **options):
    """`attend` takes this rank's tokens. These packages count on 16-bit tensors, whose `.to(float32)` is a copy."""
    generator = torch.Generator().manual_seed(0)
    *leaves, grad_out = [torch.randn(TOKENS, heads, D, generator=generator).bfloat16() for heads in (H, HK, HK, H)]
    local = [each[own].requires_grad_() for each in leaves]
    with attnmux.record() as calls:
        out = attend(*local, causal=True, **options)
    assert calls
    leaves = [each.double().requires_grad_() for each in leaves]
    parts = zip(*[each.split(lengths) for each in leaves], strict=True)
    exact = torch.cat([formula(*part, causal=True, softmax_scale=0.2)[0] for part in parts])
    ours = out, *torch.autograd.grad(out, local, grad_out[own])
    for actual, wanted in zip(ours, (exact, *torch.autograd.grad(exact, leaves, grad_out.double())), strict=True):
        torch.testing.assert_close(actual.double(), wanted[own], rtol=0, atol=2**-6 * wanted.abs().max().item())


def batched(function):
    return lambda *tensors, **options: function(*[each[None] for each in tensors], softmax_scale=0.2, **options)[0]


def with_arguments(function, *arguments):
    return lambda *tensors, **options: function(*tensors, *arguments, softmax_scale=0.2, **options)


def ring_flash_attn(rank):
    # Its 0.1.8 imports a name that transformers 5 has dropped, with any flash-attn.
    import transformers.modeling_flash_attention_utils as utilities

    utilities.is_flash_attn_greater_or_equal_2_10 = lambda: True
    import ring_flash_attn as package

    tokens, offsets = torch.arange(TOKENS), torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32)
    for name, layout in LAYOUTS.items():
        check(batched(getattr(package, f"{name}_flash_attn_func")), layout(tokens, rank))
        if name != "stripe":
            function = getattr(package, f"{name}_flash_attn_varlen_func")
            own = torch.cat([layout(each, rank) for each in tokens.split(LENGTHS)])
            check(with_arguments(function, offsets // RANKS, max(LENGTHS) // RANKS), own, LENGTHS)
    *sizes, keys = package.llama3_flash_attn_prepare_cu_seqlens(offsets, True, rank, RANKS)
    check(with_arguments(package.llama3_flash_attn_varlen_func, *sizes, 1, keys), tokens.chunk(RANKS)[rank], LENGTHS)


def yunchang(rank):
    import yunchang as package
    from yunchang.kernels import AttnType

    tokens = torch.arange(TOKENS)
    package.set_seq_parallel_pg(1, RANKS, rank, RANKS)
    for name, layout in zip(("basic", "zigzag", "strip"), LAYOUTS.values(), strict=True):
        check(batched(package.LongContextAttention(ring_impl_type=name)), layout(tokens, rank))
    for kind in (AttnType.FA, AttnType.FA3):
        check(batched(package.UlyssesAttention(dist.group.WORLD, attn_type=kind)), tokens.chunk(RANKS)[rank])


def diffusers(rank):
    """It looks for flash-attn once, as it is imported."""
    from diffusers.models.attention_dispatch import _wrapped_flash_attn_3, attention_backend, dispatch_attention_fn

    _wrapped_flash_attn_3.register_kernel("cpu", _wrapped_flash_attn_3._init_fn)  # it registers that for CUDA alone
    q, k, v = torch.randn(3, 2, 9, H, D, generator=torch.Generator().manual_seed(0)).bfloat16()
    for name in (("flash", "flash_varlen"), ("_flash_3", "_flash_varlen_3"))[rank]:
        lengths = (9, 5) if "varlen" in name else (9, 9)
        mask = torch.arange(9) < torch.tensor(lengths)[:, None] if "varlen" in name else None
        with attention_backend(name), attnmux.record() as calls:
            out = dispatch_attention_fn(q, k, v, mask, scale=0.2)
        assert calls.total() == 1
        for row, length in enumerate(lengths):
            exact = formula(q[row], k[row, :length], v[row, :length], softmax_scale=0.2)[0]
            torch.testing.assert_close(out[row].double(), exact, rtol=0, atol=2**-6 * exact.abs().max().item())


if __name__ == "__main__":
    attnmux.compat.flash_attn.install()
    dist.init_process_group("gloo")
    for each in sys.argv[1:]:
        globals()[each](dist.get_rank())
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"{each} passed", flush=True)
    dist.destroy_process_group()
