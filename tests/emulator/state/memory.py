"""Global memory and scratch, with their bounds checks.

Every address space, LDS too, has `load(threads, addresses, size)`, which gives one row of bytes per thread, and
`store(threads, addresses, rows)`. Threads are numbered across the whole batch of waves.
"""

import bisect
import ctypes

import numpy as np

from tests.emulator.faults import OutOfBounds


class Bytes:
    """A byte array that gathers and scatters runs at any alignment, with one index per run."""

    def __init__(self, array):
        self.array = array
        self._runs = {}

    def _view(self, size):
        if size not in self._runs:
            self._runs[size] = np.ndarray(len(self.array) - size + 1, f"V{size}", self.array, strides=(1,))
        return self._runs[size]

    def gather(self, offsets, size):
        return self._view(size)[offsets].view(np.uint8).reshape(-1, size)

    def scatter(self, offsets, rows):
        size = rows.shape[1]
        self._view(size)[offsets] = np.ascontiguousarray(rows).view(f"V{size}")[:, 0]


def check_range(space, offsets, size, limit):
    if offsets.min() < 0 or offsets.max() + size > limit:
        worst = offsets.min() if offsets.min() < 0 else offsets.max()
        raise OutOfBounds(f"{size} bytes at offset {worst} of {limit} bytes of {space}")


def span(tensor):
    """The (start, end) addresses of a tensor's elements."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.element_size()


class GlobalMemory:
    """Chosen (start, end) ranges of this process's memory."""

    def __init__(self, ranges):
        merged = []
        for start, end in sorted(ranges):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(end, merged[-1][1])
            elif end > start:
                merged.append([start, end])
        self._starts, self._ends = [start for start, _ in merged], [end for _, end in merged]
        self._buffers = [
            Bytes(np.frombuffer((ctypes.c_uint8 * (end - start)).from_address(start), np.uint8))
            for start, end in merged
        ]

    def _locate(self, addresses, size):
        """Yield (which threads, buffer, offsets) for each buffer that the addresses fall in."""
        first = bisect.bisect_right(self._starts, int(addresses.min())) - 1
        if first >= 0 and int(addresses.max()) + size <= self._ends[first]:
            yield slice(None), self._buffers[first], addresses - self._starts[first]
            return
        owners = np.searchsorted(self._starts, addresses, "right") - 1
        outside = (owners < 0) | (addresses > np.take(self._ends, owners) - size)
        if outside.any():
            raise OutOfBounds(self._describe(int(addresses[outside][0]), size))
        for owner in np.unique(owners):
            yield owners == owner, self._buffers[owner], addresses[owners == owner] - self._starts[owner]

    def _describe(self, address, size):
        ranges = zip(self._starts, self._ends, strict=True)
        start, end = min(ranges, key=lambda bounds: max(bounds[0] - address, address - bounds[1]))
        return (
            f"{size} bytes at global address {address:#x}, outside every buffer of the launch "
            f"(offset {address - start} from the nearest, which has {end - start} bytes)"
        )

    def load(self, threads, addresses, size):
        rows = np.empty((len(addresses), size), np.uint8)
        for chosen, buffer, offsets in self._locate(addresses, size):
            rows[chosen] = buffer.gather(offsets, size)
        return rows

    def store(self, threads, addresses, rows):
        for chosen, buffer, offsets in self._locate(addresses, rows.shape[1]):
            buffer.scatter(offsets, rows[chosen])


class Scratch:
    """Each thread's private memory. Bytes that were never written read as NaN."""

    def __init__(self, threads, size):
        self._size = size
        self._bytes = Bytes(np.full(threads * size, 0xFF, np.uint8))

    def load(self, threads, addresses, size):
        check_range("scratch", addresses, size, self._size)
        return self._bytes.gather(threads * self._size + addresses, size)

    def store(self, threads, addresses, rows):
        check_range("scratch", addresses, rows.shape[1], self._size)
        self._bytes.scatter(threads * self._size + addresses, rows)
