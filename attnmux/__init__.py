"""One attention call that picks the best kernel for the device, and says which one it picked and why."""

import torch as _torch

__version__ = "0.1.0"

if tuple(int(part) for part in _torch.__version__.split(".")[:2]) < (2, 10):
    raise ImportError(
        f"attnmux needs torch 2.10 or later, but found torch {_torch.__version__}. Run: pip install --upgrade torch"
    )

from attnmux import backends, distributed
from attnmux.dispatch.api.append import append_kv, write_kv
from attnmux.dispatch.api.explain import explain, explain_paged
from attnmux.dispatch.api.explicit import attention_backward, attention_forward
from attnmux.dispatch.api.merge import merge_attn_states
from attnmux.dispatch.api.paged import paged_attention
from attnmux.dispatch.api.prepare import prepare_mask
from attnmux.dispatch.api.sdpa import scaled_dot_product_attention
from attnmux.dispatch.api.varlen import varlen_attention
from attnmux.dispatch.masks.tile_mask import TileMask
from attnmux.dispatch.ops import flops as _flops
from attnmux.dispatch.planning.record import record
from attnmux.dispatch.planning.select import NoBackendError
from attnmux.integrations._activation import activate, deactivate
from attnmux.integrations.flex import explain_flex, flex_attention

_flops.add_formulas()  # for an exported program, which may call an op with none of our code above it

__all__ = [
    "NoBackendError",
    "TileMask",
    "activate",
    "append_kv",
    "attention_backward",
    "attention_forward",
    "backends",
    "deactivate",
    "distributed",
    "explain",
    "explain_flex",
    "explain_paged",
    "flex_attention",
    "merge_attn_states",
    "paged_attention",
    "prepare_mask",
    "record",
    "scaled_dot_product_attention",
    "varlen_attention",
    "write_kv",
]
