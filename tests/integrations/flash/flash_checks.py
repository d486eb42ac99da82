"""flash-attn's conventions, written out in float64."""

import torch
from model_checks import model_dtype

CPU = torch.device("cpu")
H, HK, D = 4, 2, 64


def randn(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, model_dtype(device)) for shape in shapes]


def int32(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def formula(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, slopes=None):
    """One sequence, (tokens, heads, dim). Returns the output and the LSE, (heads, tokens)."""
    k, v = (tensor.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (softmax_scale or D**-0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    ahead = (torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]).to(q.device)
    scores = scores if slopes is None else scores - slopes[:, None, None] * ahead.abs()
    left, right = (torch.inf if side < 0 else side for side in window_size)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    no_key = hidden.all(-1)
    scores = scores.masked_fill(hidden & ~no_key[:, None], -torch.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v) * ~no_key[:, None, None]
    return out, scores.logsumexp(-1).masked_fill(no_key, torch.inf)


def assert_near(actual, expected, inputs):
    size = expected.nan_to_num(posinf=0).abs().max().item()
    tolerance = 2e-5 if inputs.dtype == torch.float32 else 2**-6
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * size)


def maybe_compiled(function, compiles):
    return torch.compile(function, backend="aot_eager", fullgraph=True) if compiles else function


def rotated(tensor, positions, angles, interleaved):
    """Each pair as a complex number, turned by its position's angle."""
    pairs = angles[0].shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    result = tensor.double().clone()
    turn = torch.complex(*[table.double()[positions, None] for table in angles])
    turned = torch.complex(result[..., first], result[..., second]) * turn
    result[..., first], result[..., second] = turned.real, turned.imag
    return result.to(tensor.dtype)
