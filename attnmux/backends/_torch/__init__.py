"""The backends that borrow torch's kernels, `torch` and `cudnn`, and the guards against those kernels' faults."""
