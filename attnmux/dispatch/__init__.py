"""From arguments to a kernel. Each part imports only those after it: api, route, ops, planning, inputs, masks.

Private: the public names are those of `attnmux` itself.
"""
