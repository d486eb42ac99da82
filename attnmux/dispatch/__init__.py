"""From arguments to a kernel: the public functions, the choice of backend, autograd and the registered ops.

Private: the public names are those of `attnmux` itself.
"""

__all__: list[str] = []
