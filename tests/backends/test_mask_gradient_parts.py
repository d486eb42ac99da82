"""In how many parts each backend asks for the gradient of a mask that the batch shares."""

import pytest
import torch

from attnmux.backends._interface import Call, Saved
from attnmux.backends._native.aotriton import Aotriton
from attnmux.backends._native.cuda import Cuda
from attnmux.backends._native.hopper import Hopper
from attnmux.problem import Extras


def parts(backend, shape, mask_shape, mask_dtype=torch.float32, slopes=None, **options):
    query = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    mask = torch.empty(mask_shape, dtype=mask_dtype, device="meta")
    saved = Saved(query, query, query, query, query, Extras(attn_mask=mask, alibi_slopes=slopes))
    return backend().mask_gradient_parts(Call(1.0, shape[3], **options), saved, mask)


@pytest.mark.parametrize(
    ("shape", "mask_shape", "portable", "triton"),
    [
        ((4096, 4, 49, 32), (1, 4, 49, 49), 512, 4096),
        ((64, 4, 49, 32), (1, 4, 49, 49), 32, 64),
        ((256, 12, 197, 64), (1, 12, 197, 197), 10, 0),
        ((64, 12, 512, 64), (1, 1, 1, 512), 32, 64),
        ((64, 1, 512, 32), (1, 1, 512, 512), 32, 0),  # a part for each entry would be 32 times the query
        ((32, 12, 512, 64), (1, 12, 512, 512), 0, 0),
        ((15, 4, 49, 32), (1, 4, 49, 49), 0, 0),
        ((64, 4, 49, 32), (64, 1, 49, 49), 0, 0),
    ],
    ids=str,
)
def test_only_a_small_mask_under_a_large_batch_is_cut(shape, mask_shape, portable, triton):
    asked = [parts(each, shape, mask_shape, deterministic=True) for each in (Hopper, Cuda, Aotriton)]
    assert asked == [portable, portable, triton]


@pytest.mark.parametrize("mask_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_hopper_keeps_the_sums_of_its_main_kernel(mask_dtype):
    swin = (4096, 4, 49, 32), (1, 4, 49, 49), mask_dtype
    assert parts(Hopper, *swin) == 0
    for options in ({"deterministic": True}, {"softcap": 9.0}, {"slopes": torch.ones(1, 4)}):
        assert parts(Hopper, *swin, **options) == 512
    assert parts(Hopper, (4096, 4, 49, 256), *swin[1:]) == 512
    assert parts(Hopper, swin[0], (1, 4, 1, 49), mask_dtype) == 512
