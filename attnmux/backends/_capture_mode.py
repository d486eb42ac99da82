"""The driver's per-thread leave to allocate and wait while a graph is being captured."""

import ctypes

import torch

RELAXED = 2


def exchange(mode: int) -> int:
    """Sets this thread's mode, and returns the one that it had."""
    if torch.version.hip:  # through torch's library, to find the runtime that it loaded
        function = ctypes.CDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    else:
        function = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    held = ctypes.c_int(mode)
    if status := function(ctypes.byref(held)):
        raise RuntimeError(f"the GPU's driver refused to change the capture mode, with error {status}")
    return held.value
