"""The mask that a model holds: a structure, which becomes "eager"'s tensor when the model reads or changes it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attnmux._private import count_writes, is_view, no_subclass_hooks, traced_checkpoint, view_base
from attnmux.integrations.transformers._structure import Structure, additive, both, document_mask, visible

# These say nothing of the values. Compilers, hooks and checkpoints ask them of every tensor.
_PROPERTIES = (
    "shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn", "is_leaf", "is_cpu", "is_cuda",
    "is_meta", "is_mkldnn", "is_nested", "is_quantized", "is_sparse",
)  # fmt: skip
_METHODS = (
    "size", "dim", "numel", "__len__", "element_size", "get_device", "is_floating_point", "is_complex", "is_conj",
    "is_neg", "is_inference", "stride", "storage_offset", "untyped_storage", "data_ptr",
)  # fmt: skip
_METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {getattr(Tensor, name) for name in _METHODS}
_METADATA |= {Tensor.requires_grad.__set__, torch.is_floating_point}  # type: ignore[attr-defined]
_METADATA |= {view_base, count_writes, is_view}
_ALIASES = {Tensor.contiguous, Tensor.detach}
_CONVERSIONS = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.float, Tensor.clone}
# These neither write to the mask nor return a view of it.
_ARITHMETIC = {Tensor.add, Tensor.__add__, Tensor.__radd__, Tensor.masked_fill, Tensor.bool, torch.masked_fill}
_ARITHMETIC |= {Tensor.eq, Tensor.ne, Tensor.lt, Tensor.__eq__, Tensor.__ne__, Tensor.__lt__}
# What leaves by these may be written to unseen, or come back from a checkpoint's offload as an ordinary tensor.
_ESCAPES = {Tensor.copy_, Tensor.numpy, Tensor.data.__get__}  # type: ignore[attr-defined]
_CHECKPOINTS = (checkpoint, traced_checkpoint)  # only torch.compile sends these here


class LazyMask(Tensor):
    """(B, 1, L, S), with 0 for a visible key and the dtype's minimum for a hidden one.

    Its own storage is a single NaN, so that native code which reads it behind torch's back cannot go unnoticed.
    """

    sizes: tuple[int, ...]  # its shape, which as a property takes as long as the rest of a layer's call
    structure: Structure
    read_positions: bool  # whether `structure` has the packing that the position ids tell of
    whole: "LazyMask | None"  # the mask whose last rows these are
    built: Tensor | None
    counts_writes: bool  # whether its version shows every write
    escaped: bool
    replayed: bool  # whether a reentrant checkpoint must find this very mask again, to repeat its dropout
    memo: tuple[Any, ...] | None  # the packing that the layers were told of, their shape, and `structure` with it

    def current_structure(self) -> Structure | None:
        """None if the model may have changed the values."""
        if self.whole is not None:
            return None if self.whole.current_structure() is None else self.structure
        if self.built is None:
            return self.structure
        if self.escaped or not self.counts_writes or torch.compiler.is_compiling() or count_writes(self.built):
            return None
        return self.structure

    def tensor(self, remember: bool = True) -> Tensor:
        if self.whole is not None:
            return self.whole.tensor(remember)[:, :, -self.shape[2] :]
        if self.built is not None:
            return self.built
        if torch.compiler.is_compiling():
            values = self._build()
        else:
            with torch.inference_mode(False):  # or the tensor would not count the writes to it
                values = self._build()
        if remember:
            self.built, self.counts_writes = values, not torch.compiler.is_compiling()
        return values

    def _build(self) -> Tensor:
        batch, _, queries, keys = self.shape
        return additive(visible(self.structure, batch, queries, keys, self.device), self.dtype)

    def _converted(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        sample = torch.empty((0, 0, 0, 0), dtype=self.dtype, device=self.device)
        converted = func(sample, *args, **kwargs)
        if not converted.is_floating_point():
            return None
        if func is not Tensor.clone and (converted.dtype, converted.device) == (self.dtype, self.device):
            return None if kwargs.get("copy") else self
        return lazy_mask(self.structure, self.shape, converted.dtype, converted.device, self.read_positions)

    def _last_rows(self, index: Any) -> Tensor | None:
        """Models that skip all but the last tokens in their later layers slice the mask so."""
        if not isinstance(index, tuple) or len(index) not in (3, 4):
            return None
        if not all(isinstance(each, slice) and each.stop is None and each.step is None for each in index):
            return None
        start = index[2].start or 0
        if any(each.start for each in (*index[:2], *index[3:])) or not isinstance(start, int) or start > 0:
            return None
        batch, _, queries, keys = self.shape
        if start == 0 or -start >= queries:
            return self
        keep, keyless = (
            None if each is None else each[:, :, start:] for each in (self.structure.keep, self.structure.keyless)
        )
        if (offsets := self.structure.offsets) is not None:
            keep = both(keep, document_mask(offsets, batch, queries, keys, self.device, queries + start))
        structure = self.structure._replace(keep=keep, offsets=None, keyless=keyless, runs=None)
        return lazy_mask(structure, (batch, 1, -start, keys), self.dtype, self.device, self.read_positions, self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with no_subclass_hooks():
                return func(*args, **kwargs)
        if func in _CHECKPOINTS:
            return _checkpoint_around(func, args[0], args[1:], kwargs)
        if args and isinstance(args[0], LazyMask) and args[0].current_structure() is not None:
            result: Tensor | None = None
            if func in _ALIASES:
                result = args[0]
            elif func in _CONVERSIONS:
                result = args[0]._converted(func, args[1:], kwargs)
            elif func is Tensor.__getitem__:
                result = args[0]._last_rows(args[1])
            if result is not None:
                return result
        return func(*_read(args, func), **{name: _read(each, func) for name, each in kwargs.items()})


def _checkpoint_around(func: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Closes over the masks, which as arguments would have to be built."""
    named = {name: each for name, each in kwargs.items() if isinstance(each, LazyMask)}

    def body(*given: Any, **options: Any) -> Any:
        merged = [old if isinstance(old, LazyMask) else new for old, new in zip(args, given, strict=True)]
        return function(*merged, **options, **named)

    others = [None if isinstance(each, LazyMask) else each for each in args]
    return func(body, *others, **{name: each for name, each in kwargs.items() if name not in named})


def _read(argument: Any, func: Any) -> Any:
    if isinstance(argument, LazyMask):
        # A compiled checkpoint may change nothing outside itself, and the compiler merges equal builds anyway.
        values = argument.tensor(remember=not (torch.compiler.is_compiling() and func in _ARITHMETIC))
        if func in _ESCAPES:
            if argument.replayed:
                raise NotImplementedError(
                    "attn_implementation='attnmux' cannot repeat the dropout of packed sequences from an offloaded "
                    "copy of the mask; checkpoint with use_reentrant=False"
                )
            while argument.whole is not None:
                argument = argument.whole
            argument.escaped = True
        return values
    if type(argument) in (tuple, list):
        return type(argument)([_read(each, func) for each in argument])
    return argument


def lazy_mask(
    structure: Structure,
    shape: Any,
    dtype: torch.dtype,
    device: torch.device,
    read_positions: bool,
    whole: LazyMask | None = None,
) -> Tensor:
    storage = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    if not torch.compiler.is_dynamo_compiling() and type(storage) is not Tensor:  # a fake tensor has no subclasses
        return additive(visible(structure, shape[0], shape[2], shape[3], device), dtype)
    mask = storage.as_subclass(LazyMask)
    mask.structure, mask.read_positions, mask.whole = structure, read_positions, whole
    mask.sizes, mask.built, mask.memo = tuple(shape), None, None
    mask.counts_writes = mask.escaped = mask.replayed = False
    return mask
