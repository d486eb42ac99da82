"""The arithmetic of gpt-oss's experts, for either platform."""

import torch


def gpt_oss_experts(tokens, up, down, up_bias, down_bias, shares, experts):
    """Yields each chosen expert's part of the output."""
    for share, expert in zip(shares.T, experts.T.long(), strict=True):
        hidden = torch.einsum("toi,ti->to", up[expert], tokens) + up_bias[expert]
        gate, linear = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
        hidden = gate * torch.sigmoid(1.702 * gate) * (linear + 1)
        yield share[:, None] * (torch.einsum("toi,ti->to", down[expert], hidden) + down_bias[expert])
