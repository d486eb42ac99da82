import re

import pytest
import torch
from checks import check, check_forward
from inputs import make_qkv
from targets import Target

import attnmux

FALLBACK = Target("cpu", "math", lambda *_: False, is_default=True)  # whichever backend `explain` names


def call_needing(feature):
    """The arguments of a call that needs this feature and no other; None gives a plain call."""
    dtype = torch.float16 if feature == "fp16" else torch.bfloat16
    query, key, value = make_qkv(FALLBACK, (1, 2, 75, 40 if feature == "uneven_k" else 64), dtype=dtype)
    pattern = torch.arange(75 * 75).view(75, 75) % 7
    offsets = torch.tensor([0, 30, 75], dtype=torch.int32)
    keywords = {
        "alibi": {"alibi_slopes": torch.tensor([0.125, 0.5])},
        "dropout": {"dropout_p": 0.25},
        "local": {"window": (20, 0)},
        "softcap": {"softcap": 2.0},
        "bias": {"attn_mask": pattern.to(dtype)},
        "mask": {"attn_mask": pattern > 1},
        "sinks": {"sinks": torch.tensor([1.0, 3.0])},
        "varlen": {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets},
    }
    return {
        "query": query.requires_grad_(feature == "backward"),
        "key": key,
        "value": value,
        **keywords.get(feature, {}),
    }


def assert_refused_and_served_by_another(backend, feature, setting):
    call = public = call_needing(feature)
    if feature == "varlen":
        public = call | {name: call[name][0].transpose(0, 1) for name in ("query", "key", "value")}
    explanation = attnmux.explain(**public)
    (reason,) = explanation.refusals[backend]
    assert f"({setting})" in reason
    assert explanation.backend in ("torch", "math")
    with pytest.raises(attnmux.NoBackendError, match=f"{backend}: {re.escape(reason)}"):
        if feature == "varlen":
            attnmux.varlen_attention(**public, max_seqlen_q=45, max_seqlen_k=45, backend=backend)
        else:
            attnmux.scaled_dot_product_attention(**call, backend=backend)
    if feature == "dropout":
        with attnmux.record() as calls:
            attnmux.scaled_dot_product_attention(**call)
        assert calls == {"math": 1}
    else:
        (check if feature == "backward" else check_forward)(FALLBACK, **call)
