"""From checked arguments to a cached plan: which kernels serve a call, and with what numbers."""
