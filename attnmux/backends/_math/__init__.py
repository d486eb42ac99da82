"""The `math` backend: every feature, dtype and device, in PyTorch ops, with memory linear in length."""
