"""A small model for exported programs that must outlive changes to the ops.

`python saved_program.py saved/NAME.pt2` saves it with whichever attnmux is on the path. Add files; never replace one.
"""

import sys

import torch

import attnmux


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = torch.nn.Parameter(torch.randn(8, 48, generator=generator) / 3)
        self.sinks = torch.nn.Parameter(torch.randn(2, generator=generator))

    def forward(self, x, mask, offsets):
        query, key, value = (x @ self.weight).view(-1, 3, 2, 8).unbind(1)
        by_head = [each.transpose(0, 1) for each in (query, key, value)]
        dense, lse = attnmux.scaled_dot_product_attention(*by_head, mask, 0.25, sinks=self.sinks, return_lse=True)
        packed, packed_lse = attnmux.varlen_attention(
            query, key, value, offsets, offsets, 12, 12, dropout_p=0.5, is_causal=True, return_lse=True
        )
        return attnmux.merge_attn_states([dense, packed.transpose(0, 1)], [lse, packed_lse])


def inputs():
    generator = torch.Generator().manual_seed(1)
    x, mask = torch.randn(12, 8, generator=generator), torch.rand(12, 12, generator=generator) > 0.3
    return x, mask, torch.tensor([0, 5, 12])


def train(module):
    """The results of a seeded step, and the gradients of the parameters."""
    torch.manual_seed(2)
    out, lse = module(*inputs())
    return [out, lse, *torch.autograd.grad(out.square().sum() + lse.sum(), [module.weight, module.sinks])]


if __name__ == "__main__":
    program = torch.export.export(Model(), inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    results = repr([each.tolist() for each in train(program.module())])
    torch.export.save(program, sys.argv[1], extra_files={"results": results})
