"""Merging attention over disjoint sets of keys."""

from collections.abc import Sequence

from torch import Tensor

from attnmux.dispatch.ops import merge


def merge_attn_states(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combines attention over disjoint sets of keys into attention over all of them. Differentiable.

    Args:
        outputs: each part's output, (..., S, D), all of one shape and dtype, with any strides. Under autocast,
            parts of several dtypes are cast to the widest.
        lses: each part's LSE, (..., S), in fp32 (fp64 for fp64 outputs). Where it is either infinity the part is
            empty, and its output there is ignored.

    Returns:
        (out, lse). The output follows the first part's memory order. Where every part is empty they are 0 and -inf.

    Example:
        >>> attend = attnmux.scaled_dot_product_attention
        >>> query, key, value = torch.randn(3, 8, 32, 64)
        >>> halves = [attend(query, k, v, return_lse=True) for k, v in zip(key.chunk(2, 1), value.chunk(2, 1))]
        >>> out, lse = attnmux.merge_attn_states(*zip(*halves))
        >>> torch.allclose(out, attend(query, key, value), atol=1e-5)
        True
    """
    return merge.call(outputs, lses)
