"""Finds the band in one of transformers' mask functions, by calling it with symbols in place of indices.

Unlike a look into the function's closure, this works under torch.compile too.
"""

from typing import Any

Window = tuple[int | None, int | None]


class _NotABand(Exception):
    """The function did something that no band or chunk does."""


def _tighter(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


class Band:
    """Query q sees the keys from q - left to q + right, and if `chunked`, only those in its own chunk."""

    device = None

    def __init__(self, left: int | None = None, right: int | None = None, chunked: bool = False) -> None:
        self.left, self.right, self.chunked = left, right, chunked

    def to(self, device: Any) -> "Band":
        return self

    def __and__(self, other: "Band") -> "Band":
        return Band(_tighter(self.left, other.left), _tighter(self.right, other.right), self.chunked or other.chunked)


class _Chunk:
    """An index less the left padding, and then divided by the size of a chunk."""

    def __floordiv__(self, size: int) -> "_Chunk":
        return self

    def __eq__(self, other: Any) -> Any:
        return Band(chunked=True)


class _Distance:
    """The query's index less the key's."""

    def __init__(self, absolute: bool = False) -> None:
        self.absolute = absolute

    def __abs__(self) -> "_Distance":
        return _Distance(True)

    def __le__(self, limit: int) -> Band:
        return Band(limit, limit if self.absolute else None)


class _Index:
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Chunk:
        """Dynamo takes an operator with a tensor on either side for torch's, and never calls `__sub__`."""
        if "sub" not in func.__name__:
            raise _NotABand
        return _Chunk()


class _Query(_Index):
    """The query's index, less `back`."""

    def __init__(self, back: int = 0) -> None:
        self.back = back

    def new_ones(self, shape: Any, dtype: Any) -> Band:  # how an intersection starts
        return Band()

    def new_zeros(self, shape: Any, dtype: Any) -> Band:  # how a union starts
        raise _NotABand

    def __ge__(self, least: Any) -> Band:
        if self.back or not isinstance(least, int) or least > 0:
            raise _NotABand
        return Band()

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, int):
            return _Query(self.back + other)
        if not isinstance(other, _Key):
            return _Chunk()
        if self.back:
            raise _NotABand
        return _Distance()


class _Key(_Index):
    """The key's index."""

    def __le__(self, query: _Query) -> Band:
        return Band(right=-query.back)

    def __gt__(self, query: _Query) -> Band:
        return Band(left=query.back - 1)

    def __sub__(self, left_padding: Any) -> _Chunk:
        return _Chunk()


def find_band(mask_function: Any) -> Band | None:
    """None unless the function is a band round the diagonal, or chunks of one."""
    try:
        band = mask_function(0, 0, _Query(), _Key())
    except (_NotABand, AttributeError, IndexError, RuntimeError, TypeError):  # a symbol lacks what it was asked for
        return None
    if not isinstance(band, Band):
        return None
    return (
        band if all(side is None or (isinstance(side, int) and side >= 0) for side in (band.left, band.right)) else None
    )
