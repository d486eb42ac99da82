"""Torch's GPU attention ops on the CPU, rounding their scores and their one fp32 LSE as the real kernels do."""

import math
from types import SimpleNamespace

import torch
from torch.nn.functional import pad

from attnmux.backends import _device
from attnmux.backends._interface import Backend
from attnmux.backends._math.attention import Math
from attnmux.backends._torch import cudnn, cudnn_ops, efficient, flash, gpu, rocm

LOG2E = torch.tensor(math.log2(math.e))


def _products(query, key, backward=False):
    """Sixteen columns at a time into an fp32 sum. Only in fp32 does backward add them in another order."""
    steps = range(0, query.shape[3], 16)
    total = torch.zeros(())
    for first in reversed(steps) if backward and query.dtype == torch.float32 else steps:
        total = (total + query[..., first : first + 16].double() @ key[..., first : first + 16].double().mT).float()
    return total


def _scores(query, key, bias, scale, band, backward=False):
    left, right, diagonal = band
    distance = torch.arange(key.shape[2]) - torch.arange(query.shape[2])[:, None] - diagonal
    hidden = ((distance > right) & (right >= 0)) | ((distance < -left) & (left >= 0))
    scores = _products(query, key, backward) * scale
    return (scores if bias is None else scores + bias).masked_fill(hidden, -math.inf)


def _repeated(tensor, query):
    return tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _forward(query, key, value, bias, scale, band):
    exponents = _scores(query, _repeated(key, query), bias, scale, band) * LOG2E
    peak = exponents.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0.0)
    weights = (exponents - peak).exp2()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    out = weights.to(value.dtype).float() @ _repeated(value, query).float() / total
    return out.to(value.dtype), (peak / LOG2E + total.log()).squeeze(-1)


def _backward(grad_out, query, key, value, out, lse, bias, scale, band):
    dtype, kv_heads = query.dtype, key.shape[1]
    key, value, grad_out = _repeated(key, query), _repeated(value, query), grad_out.float()
    weights = (_scores(query, key, bias, scale, band, backward=True) - lse.unsqueeze(-1)).exp()
    grad_scores = weights * (grad_out @ value.float().mT - (grad_out * out).sum(-1, keepdim=True))
    weights, grad_scores = weights.to(dtype).float(), grad_scores.to(dtype).float()
    shared = grad_scores.mT @ query.float() * scale, weights.mT @ grad_out
    grads = grad_scores @ key.float() * scale, *(each.unflatten(1, (kv_heads, -1)).sum(2) for each in shared)
    return [each.to(dtype) for each in (*grads, grad_scores)]


def _swapped(*tensors):
    assert all(each.stride(3) == 1 and each.shape[3] % 8 == 0 for each in tensors)
    return [each.transpose(1, 2) for each in tensors]


def _check_cudnn_operands(query, key, value, bias):
    assert min(query.shape[2], key.shape[2]) > 1
    for each in (query, key, value) if bias is None else (query, key, value, bias):
        assert each.dtype == query.dtype and each.stride(3) == 1 and each.data_ptr() % 16 == 0
        assert all(stride % 8 == 0 for stride in each.stride()[:3])
    assert bias is None or bias.shape[3] == key.shape[2]


def _cudnn_forward(query, key, value, bias, stats, dropout_p, causal, *, scale):
    """Nothing is promised for a row with no finite exponent, so it gets a result that is wrong and looks sound."""
    _check_cudnn_operands(query, key, value, bias)
    band = -1, 0 if causal else -1, 0
    out, lse = _forward(query, key, value, bias, scale, band)
    is_lost = (_scores(query, _repeated(key, query), bias, scale, band) * LOG2E == -math.inf).all(-1, keepdim=True)
    return out.masked_fill(is_lost, 1), lse.unsqueeze(-1).masked_fill(is_lost, 1) if stats else None


def _cudnn_backward(grad_out, query, key, value, out, lse, seed, offset, bias, *rest, scale):
    """Zeros fill the last tile of keys and of queries. They are scored too, under any bias that all rows share."""
    _check_cudnn_operands(query, key, value, bias)
    assert grad_out.stride() == out.stride() and lse.is_contiguous()
    queries, keys = query.shape[2], key.shape[2]
    more_queries, more_keys = -queries % 64, 0 if rest[-1] and queries == keys else -keys % 128
    if bias is None or rest[-1]:
        more_queries = 0
    grad_out, query, out, lse = (pad(each, (0, 0, 0, more_queries)) for each in (grad_out, query, out, lse))
    key, value = (pad(each, (0, 0, 0, more_keys)) for each in (key, value))
    if bias is not None:
        bias = pad(bias, (0, more_keys, 0, more_queries if bias.shape[2] > 1 else 0))
    grads = _backward(grad_out, query, key, value, out, lse.squeeze(-1), bias, scale, (-1, 0 if rest[-1] else -1, 0))
    return [grad[:, :, :length] for grad, length in zip(grads[:3], (queries, keys, keys), strict=True)]


def _flash_forward(query, key, value, *rest, scale, window_size_left, window_size_right):
    assert query.shape[3] == value.shape[3] <= 256
    band = window_size_left, window_size_right, key.shape[1] - query.shape[1]
    query, key, value = _swapped(query, key, value)
    out, lse = _forward(query, key, value, None, scale, band)
    if key.shape[2] > 256 and band[:2] == (-1, -1):  # with so few tiles it cuts the keys, and merges the parts
        pieces = zip(key.split(256, 2), value.split(256, 2), strict=True)
        outs, lses = map(torch.stack, zip(*(_forward(query, *each, None, scale, band) for each in pieces), strict=True))
        lse = lses.logsumexp(0)
        out = (outs * (lses - lse).exp().unsqueeze(-1)).sum(0).to(value.dtype)
    return out.transpose(1, 2), lse


def _flash_backward(grad_out, query, key, value, out, lse, *rest, scale, window_size_left, window_size_right):
    assert query.shape[3] == value.shape[3] <= 256
    band = window_size_left, window_size_right, key.shape[1] - query.shape[1]
    return _swapped(*_backward(*_swapped(grad_out, query, key, value, out), lse, None, scale, band)[:3])


def _efficient_band(kind, query, key):
    return -1, 0 if kind else -1, key.shape[1] - query.shape[1] if kind == 2 else 0


def _efficient_forward(query, key, value, bias, *rest, scale):
    out, lse = _forward(*_swapped(query, key, value), bias, scale, _efficient_band(rest[-2], query, key))
    return out.transpose(1, 2), pad(lse, (0, -lse.shape[2] % 32), value=math.inf)


def _efficient_backward(grad_out, query, key, value, bias, out, *rest, scale, num_splits_key):
    lse, band = rest[4][..., : query.shape[1]], _efficient_band(rest[-2], query, key)
    *grads, grad_bias = _backward(*_swapped(grad_out, query, key, value, out), lse, bias, scale, band)
    return *_swapped(*grads), grad_bias


def _amd_forward(query, key, value, bias, *rest, scale):
    """With what torch's adapters and AOTriton demand, and AOTriton's LSE."""
    *_, causal_kind, stats = rest
    assert query.shape[2:] == key.shape[2:] == value.shape[2:] and scale > 0
    assert not causal_kind or (bias is None and query.shape[1] == key.shape[1])
    assert bias is None or bias.dtype == query.dtype
    out, lse = _forward(*_swapped(query, key, value), bias, scale, _efficient_band(causal_kind, query, key))
    if bias is not None:
        lse = lse.masked_fill((bias * LOG2E == -math.inf).all(-1), -2.36e38)
    return out.transpose(1, 2), lse if stats else lse[..., :0]


def _amd_backward(grad_out, query, key, value, bias, out, *rest, scale, num_splits_key):
    assert query.shape[2:] == key.shape[2:] == value.shape[2:] and bias is num_splits_key is None
    assert rest[4].shape[2] == query.shape[1] and rest[4].is_contiguous()
    return _efficient_backward(grad_out, query, key, value, bias, out, *rest, scale=scale, num_splits_key=None)


class _AmdTorch(Backend):
    name = "torch"

    def unavailable(self, device):
        return rocm.unavailable(_device.architecture(device))

    def kernels(self, problem):
        return rocm.KERNELS


def install_amd(pretend, monkeypatch, architecture, *own):
    """`torch` then takes CPU tensors down its path for AMD GPUs."""
    monkeypatch.setattr(efficient, "efficient_forward", _amd_forward)
    monkeypatch.setattr(efficient, "efficient_backward", _amd_backward)
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    pretend(architecture, _AmdTorch(), *own)


class _Cudnn(cudnn.Cudnn):
    def unavailable(self, device):
        return []


class _Torch(Math):
    name = "torch"

    def forward(self, call, query, key, value, extras, out, stats):
        return gpu.forward(call, query, key, value, extras.attn_mask, out, stats)

    def backward(self, call, saved, grad_out, grad_lse, mask_grad, sinks_grad):
        return gpu.backward(call, saved, grad_out, grad_lse, mask_grad)


class _Own(Math):
    name = "cuda"


def install(pretend, monkeypatch, architecture="sm_90"):
    """`cudnn` and `torch` then take CPU tensors down their GPU paths, and `math` stands for our own kernels."""
    monkeypatch.setattr(cudnn_ops, "sdpa_cudnn", _cudnn_forward)
    monkeypatch.setattr(cudnn_ops, "sdpa_cudnn_backward", _cudnn_backward)
    monkeypatch.setattr(flash, "flash_forward", _flash_forward)
    monkeypatch.setattr(flash, "flash_backward", _flash_backward)
    monkeypatch.setattr(efficient, "efficient_forward", _efficient_forward)
    monkeypatch.setattr(efficient, "efficient_backward", _efficient_backward)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(multi_processor_count=132))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    pretend(architecture, _Cudnn(), _Torch(), _Own())
