"""The arguments and the results of `flex_attention`."""

from typing import Any, NamedTuple

from torch import Tensor

from attnmux._checks import check_tensor

ONE_BLOCK = 2**30, 2**30  # the block size of torch's mask for any length, whose lists say nothing


class FlexCall(NamedTuple):
    """Torch's arguments, in its order. It has no properties, which torch 2.10 cannot trace on a named tuple."""

    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Any = None
    block_mask: Any = None
    scale: float | None = None
    enable_gqa: bool = False
    return_lse: bool = False
    kernel_options: Any = None
    return_aux: Any = None

    def has_lists(self) -> bool:
        return self.block_mask is not None and tuple(self.block_mask.BLOCK_SIZE) != ONE_BLOCK

    def wants_lse(self) -> bool:
        return bool(self.return_lse or (self.return_aux is not None and self.return_aux.lse))

    def wants_max_scores(self) -> bool:
        return self.return_aux is not None and self.return_aux.max_scores

    def check(self) -> None:
        from torch.nn.attention.flex_attention import AuxRequest, BlockMask

        for name, tensor in zip(self._fields, self[:3], strict=False):
            if tensor.dim() != 4:
                raise ValueError(f"{name} must be (batch, heads, length, head dim), got shape {tuple(tensor.shape)}")
        if self.score_mod is not None and not callable(self.score_mod):
            raise TypeError(f"score_mod must be a function or None, got {type(self.score_mod).__name__}")
        if self.return_aux is not None and not isinstance(self.return_aux, AuxRequest):
            raise TypeError(f"return_aux must be an AuxRequest or None, got {type(self.return_aux).__name__}")
        if self.return_lse and self.return_aux is not None:
            raise ValueError("pass return_lse or return_aux, not both")
        if (mask := self.block_mask) is None:
            return
        if not isinstance(mask, BlockMask):
            raise TypeError(
                f"block_mask must be a BlockMask or None, got {type(mask).__name__}; "
                "scaled_dot_product_attention takes a tensor or a TileMask"
            )
        check_tensor("block_mask", mask.kv_num_blocks, self.query.device, (mask.kv_num_blocks.dtype,))
        lengths = self.query.shape[2], self.key.shape[2]
        if self.has_lists() and tuple(mask.seq_lengths) != lengths:
            raise ValueError(f"block_mask is for lengths {tuple(mask.seq_lengths)}, but the call has {lengths}")

    def results(self, out: Tensor, lse: Tensor | None) -> Any:
        from torch.nn.attention.flex_attention import AuxOutput

        if self.return_aux is None:
            return (out, lse) if self.return_lse else out
        return out, AuxOutput(lse=lse if self.return_aux.lse else None)
