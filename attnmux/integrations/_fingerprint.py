"""A key for compiled graphs on the disk, which must be traced again if a call could go elsewhere."""

import hashlib

import attnmux
from attnmux.backends import _order, _registry


def fingerprint(*more: object) -> str:
    """Of all that decides whether a call stays with torch."""
    switches = [*map(_registry.turned_off, _registry.BACKENDS)]
    facts = attnmux.__version__, attnmux.backends.build_info(), switches, _order.allowed_names(None), *more
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
