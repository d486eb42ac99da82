"""Build tooling. It is shipped in the source distribution, is never installed, and does not import torch."""


class BuildError(Exception):
    """A problem that the person building can fix; its message is one line that says how."""
