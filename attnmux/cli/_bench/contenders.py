"""Ways to run a workload: through attnmux, and through each peer."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnmux
from attnmux._private import find, flash_forward
from attnmux.cli._bench import paged, serving
from attnmux.cli._bench.cells import FORWARD, Cell
from attnmux.cli._bench.step import Step
from attnmux.cli._bench.workload import Workload, dense_mask, predicate

Call = Callable[[], Tensor]

OURS = "attnmux"


class Refused(Exception):
    """The contender cannot run this cell; the message says why."""


@dataclass(frozen=True)
class Contender:
    name: str
    bind: Callable[[Workload], Call]  # does what need not be timed, such as building a mask
    ours: bool = False
    takes: Callable[[Cell], bool] = lambda cell: True
    adapt: Callable[[Workload], Workload] = lambda work: work  # what it runs, and is judged on, for a workload


def _refuse_math(chosen: str | None) -> None:
    if chosen == "math":
        raise Refused("only `math` accepts it, which is timed on a GPU only with --backends math")


def ours(backend: str | None = None, *, math_on_gpu: bool = True) -> Contender:
    """attnmux with one backend, or with the one that it chooses."""

    def bind(work: Workload) -> Call:
        if isinstance(work, Step):
            if not (backend or math_on_gpu or work.query.is_cpu):
                _refuse_math(serving.our_call(attnmux.explain_paged, work)().backend)
            return serving.ours(work, backend)
        if work.cell.page:
            return paged.ours(work, backend)
        keywords = work.keywords()
        if work.cell.prepared:
            keywords["attn_mask"] = attnmux.prepare_mask(keywords["attn_mask"])
        packed = work.packed_arguments() if work.cell.lengths else None
        tensors: tuple[Any, ...] = packed[:3] if packed else (*work.operands(),)
        if backend:
            keywords["backend"] = backend
        elif not (math_on_gpu or work.query.is_cpu):
            offsets: dict[str, Any] = {"cu_seqlens_q": packed[3], "cu_seqlens_k": packed[4]} if packed else {}
            _refuse_math(attnmux.explain(*tensors, **keywords | offsets).backend)
        if packed:
            return partial(attnmux.varlen_attention, *packed, **keywords)
        if work.cell.tangents:
            attend, tangents = partial(attnmux.scaled_dot_product_attention, **keywords), (*map(torch.cos, tensors),)
            return _output_of(partial(torch.func.jvp, attend, tensors, tangents))
        if work.cell.max_logit:
            return _output_of(
                partial(attnmux.scaled_dot_product_attention, *tensors, **keywords, return_max_logit=True)
            )
        return partial(attnmux.scaled_dot_product_attention, *tensors, **keywords)

    return Contender(f"{OURS}:{backend}" if backend else OURS, bind, ours=True)


def plain(contender: Contender) -> Contender:
    """One of ours as a peer, on the cell without the feature whose cost is measured."""
    return replace(contender, name="plain", ours=False, adapt=lambda work: work.plain())


def _output_of(call: Callable[[], Tensor | tuple]) -> Call:
    return lambda: _first(call())


def _torch(kernel: SDPBackend | None, work: Workload) -> Call:
    if work.cell.page:
        raise Refused("it takes no paged cache")
    if work.cell.lengths:
        if kernel != SDPBackend.FLASH_ATTENTION or not work.query.is_cuda:
            raise Refused("it takes no packed sequences")
        return _output_of(partial(flash_forward, *work.packed_arguments(), 0.0, True, False))
    keywords = work.keywords()
    if "softcap" in keywords:
        raise Refused("it has no softcap")
    if keywords.pop("window", None):
        keywords.update(attn_mask=dense_mask(work.cell, work.query.device), is_causal=False)
    call = partial(F.scaled_dot_product_attention, work.query, work.key, work.value, **keywords)
    if kernel is None:
        return call

    def call_with_kernel() -> Tensor:
        try:
            with sdpa_kernel(kernel):
                return call()
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                raise Refused("torch does not offer this kernel for the call") from error
            raise

    return call_with_kernel


def _flex(work: Workload) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    cell, device, bias = work.cell, work.query.device, work.attn_mask
    if cell.dropout or cell.page:
        raise Refused("it has no dropout" if cell.dropout else "it takes no paged cache")
    torch.compiler.reset()  # after a few shapes, torch would stop recompiling and quietly run it eagerly
    block_mask = None
    if keep := predicate(cell, device):
        create = torch.compile(create_block_mask) if cell.prepared else create_block_mask  # which stores every score
        block_mask = create(keep, cell.batch, None, cell.queries, cell.keys, device=device)
    score_mod = None
    if cap := cell.softcap:
        score_mod = lambda score, batch, head, query, key: cap * torch.tanh(score / cap)  # noqa: E731
    elif cell.bias and bias is not None:
        each = cell.bias_batch > 1
        score_mod = lambda score, batch, head, query, key: score + bias[batch if each else 0, head, query, key]  # noqa: E731
    compiled = torch.compile(flex_attention, dynamic=False)

    def call() -> Tensor:
        with find("patch_aot_config")(donated_buffer=False):  # a donated buffer forbids a second backward on the graph
            grouped = cell.kv_heads != cell.heads
            return _first(compiled(work.query, work.key, work.value, score_mod, block_mask, enable_gqa=grouped))

    return call


def import_fa3() -> ModuleType | None:
    try:
        return importlib.import_module("flash_attn_interface")
    except (ImportError, OSError):
        return None


def _fa3(work: Workload) -> Call:
    cell, module = work.cell, import_fa3()
    if module is None:
        raise Refused("flash_attn_interface cannot be imported")
    if work.attn_mask is not None or cell.dropout or work.query.dtype == torch.float32:
        raise Refused("it has no mask, bias, dropout or float32")
    if cell.eight_bit == "precision 8bit":
        raise Refused("it does not quantise")
    if isinstance(work, Step):
        if cell.sinks or (cell.head_dim > 256 and work.traffic.layout != "latent"):
            raise Refused("it has no sinks, and no head dim above 256 but MLA's")
        return serving.fa3(module, work)
    if cell.page:
        return paged.fa3(module, work)
    if cell.lengths:
        return _output_of(partial(module.flash_attn_varlen_func, *work.packed_arguments(), causal=True))
    window = (-1, -1) if cell.window is None else (cell.window, 0)
    inputs = [tensor.transpose(1, 2) for tensor in work.operands()]
    # Only its call for caches splits the keys among blocks.
    is_decoding = cell.queries < cell.keys and cell.passes == (FORWARD,)
    function = module.flash_attn_with_kvcache if is_decoding else module.flash_attn_func
    call = partial(function, *inputs, causal=cell.causal, window_size=window, softcap=cell.softcap or 0.0)
    return lambda: _first(call()).transpose(1, 2)


def _first(result: Tensor | tuple) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


PEERS = {
    peer.name: peer
    for peer in (
        Contender("torch", partial(_torch, None)),
        Contender("cudnn", partial(_torch, SDPBackend.CUDNN_ATTENTION)),
        Contender("flash", partial(_torch, SDPBackend.FLASH_ATTENTION)),
        Contender("efficient", partial(_torch, SDPBackend.EFFICIENT_ATTENTION)),
        Contender("flex", _flex),
        Contender("fa3", _fa3),
    )
}


def default_peers(device: torch.device) -> list[Contender]:
    if device.type == "cpu":
        return [PEERS["torch"]]
    # Compiling takes seconds a row, and on full and causal attention the fixed kernels lead.
    flex = Contender("flex", _flex, takes=lambda cell: cell.changes_scores)
    return [PEERS["cudnn"], PEERS["flash"], PEERS["efficient"], flex, *([PEERS["fa3"]] if import_fa3() else [])]
