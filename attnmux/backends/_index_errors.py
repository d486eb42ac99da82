"""How a bad index value that only the GPU saw becomes a ValueError at the next call.

Each device has a mailbox of int64 words in host memory that the device can write, so looking into it waits for nothing:

    word 0          0, or kind | row << 4 | column << 34
    word 1          the bad value
    word 1 + kind   that kind's limit

A writer stores the limit first and word 0 last, and never reads. Of several bad entries any one may win.
"""

import contextlib
import ctypes
import enum
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux._private import storage_at
from attnmux.backends import _device

_WORDS = 16
_SPARE_WORD = _WORDS - 1  # takes the stores of torch ops that have found nothing
_ROW_SHIFT, _COLUMN_SHIFT = 4, 34


class Kind(enum.IntEnum):
    PAGE = 1
    LENGTH = 2
    START = 3
    QUERY_OFFSET = 4
    KEY_OFFSET = 5
    APPEND_OFFSET = 6
    NO_ROOM = 7
    NO_ROTARY_ROOM = 8
    SLOT = 9
    POSITION = 10


class Fault(NamedTuple):
    """The entries of an index tensor, (rows,) or (rows, columns), that break one rule. There may be none."""

    kind: Kind
    values: Tensor
    is_bad: Tensor
    limit: int


_OFFSET_RULE = "be between 0 and the {limit} tokens, and not below an earlier entry"
_RULES = {
    Kind.PAGE: ("block_table", "be a page from 0 to {last}"),
    Kind.LENGTH: ("seq_lens", "be between 0 and {limit}, the keys that the call has room for"),
    Kind.START: ("cache_leftpad", "be between 0 and its sequence's length"),
    Kind.QUERY_OFFSET: ("cu_seqlens_q", _OFFSET_RULE),
    Kind.KEY_OFFSET: ("cu_seqlens_k", _OFFSET_RULE),
    Kind.APPEND_OFFSET: ("cu_seqlens", _OFFSET_RULE),
    Kind.NO_ROOM: ("seq_lens", "leave room for its new tokens in the {limit} slots that a sequence's pages can hold"),
    Kind.NO_ROTARY_ROOM: ("seq_lens", "leave room for its new tokens in the {limit} positions of rotary_cos"),
    Kind.SLOT: ("slots", "be below the cache's {limit} slots"),
    Kind.POSITION: ("positions", "be a row of the rotary table, from 0 to {last}, counting any offset"),
}

mailboxes: dict[torch.device, Tensor] = {}
_host_words: dict[torch.device, memoryview] = {}
_watched: list[memoryview] = []  # the same, in a list, which may grow while another thread walks it
_lock = threading.Lock()


def describe(kind: Kind, index: Sequence[int], value: int, limit: int, name: str | None = None) -> str:
    usual_name, rule = _RULES[kind]
    entry = f"{name or usual_name}[{', '.join(map(str, index))}]"
    return f"{entry} is {value}, but must {rule.format(limit=limit, last=limit - 1)}"


def _indexed(device: torch.device) -> torch.device:
    if device.type == "cuda":
        return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
    return torch.device(device.type)


def _allocate(device: torch.device) -> tuple[Tensor, memoryview]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        _device.exchange_capture_mode(_device.RELAXED)  # before 2.11, torch's pinning would spoil a capture
    tensor = host = torch.zeros(_WORDS, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    if device.type == "cuda":  # pinned memory has the same address on every GPU
        storage = storage_at(host.data_ptr(), device, host.nbytes)
        tensor = torch.empty(0, dtype=torch.int64, device=device).set_(storage, 0, (_WORDS,), (1,))
    words = (ctypes.c_int64 * _WORDS).from_address(host.data_ptr())
    words.owner = host  # type: ignore[attr-defined]
    return tensor, memoryview(words).cast("B").cast("q")


def _allocate_in_new_thread(device: torch.device) -> tuple[Tensor, memoryview]:
    """That has none of this one's modes, transforms or capturing stream. An executor refuses once main has returned."""
    result: Future[tuple[Tensor, memoryview]] = Future()

    def allocate() -> None:
        try:
            result.set_result(_allocate(device))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=allocate).start()
    return result.result()


def mailbox(device: torch.device) -> Tensor:
    """The mailbox as a tensor of `device`, a GPU or the CPU. It is never freed, since captured graphs point to it."""
    if (tensor := mailboxes.get(device)) is not None:
        return tensor
    device = _indexed(device)
    with _lock:
        if device not in mailboxes:
            tensor, words = _allocate_in_new_thread(device)
            _host_words[device] = words
            _watched.append(words)
            mailboxes[device] = tensor
    return mailboxes[device]


def report(fault: Fault) -> None:
    """Records the first bad entry, if any, in torch ops that do not wait."""
    kind, values, is_bad, limit = fault
    if not (is_bad.numel() and (is_bad.is_cuda or is_bad.is_cpu)):  # on any other device the host has checked
        return
    words, columns = mailbox(is_bad.device), is_bad.shape[1:].numel()
    found, first = is_bad.flatten().long().max(0, keepdim=True)
    entry = int(kind) + first // columns * 2**_ROW_SHIFT + first % columns * 2**_COLUMN_SHIFT
    value = values.flatten()[first].long()
    for word, content in ((1 + kind, torch.full_like(first, limit)), (1, value), (0, entry)):
        words.scatter_(0, _SPARE_WORD + found * (word - _SPARE_WORD), content)


def reject(fault: Fault, name: str | None = None) -> None:
    """Raises for the first bad entry at once, which on a GPU means waiting for it."""
    if fault.is_bad.any():
        index = tuple(fault.is_bad.nonzero()[0].tolist())
        raise ValueError(describe(fault.kind, index, int(fault.values[index]), fault.limit, name))


def _finish_writers(device: torch.device) -> None:
    """The rest of a bad call may be about to record the same fault again."""
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        if not torch.cuda.is_current_stream_capturing() and not stream.query():
            stream.record_event().synchronize()


def _raise_if_own(device: torch.device) -> None:
    device = _indexed(device)
    words = _host_words.get(device)
    if words is None or not words[0]:
        return
    if device.type == "cuda":
        _finish_writers(device)
    with _lock:
        entry, value, *limits = words.tolist()
        if not entry:  # another thread has raised it
            return
        words[0] = 0
    kind = Kind(entry % 2**_ROW_SHIFT)
    row, column = entry % 2**_COLUMN_SHIFT >> _ROW_SHIFT, entry % 2**64 >> _COLUMN_SHIFT
    fault = describe(kind, (row, column) if kind is Kind.PAGE else (row,), value, limits[kind - 1])
    raise ValueError(
        f"in an earlier call on {device}, {fault}. That call gave NaN, or wrote nothing, where it needed the entry, "
        "and this call has not run. ATTNMUX_CHECK=1 raises in the faulty call itself"
    )


@contextlib.contextmanager
def unreported(device: torch.device) -> Iterator[None]:
    """Forgets what the block's kernels record. The device must be idle at its start and at its end."""
    device = _indexed(device)
    before = _host_words[device].tolist() if device in _host_words else [0] * _WORDS
    try:
        yield
    finally:
        if (words := _host_words.get(device)) is not None:
            for index in reversed(range(_WORDS)):
                words[index] = before[index]


def has_mail() -> bool:
    """Whether any device has met a bad index value that no call has raised yet."""
    for words in _watched:  # noqa: SIM110, since `any` takes three times as long
        if words[0]:
            return True
    return False


def raise_pending(device: torch.device) -> None:
    """Raises ValueError, once, if an earlier call on `device` met a bad index value."""
    if has_mail():
        _raise_if_own(device)
