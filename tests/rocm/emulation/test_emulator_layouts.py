"""Triton's kernels pin the emulator's matrix layouts, so that it cannot share a mistake with our own kernels."""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import emulator
from tests.emulator.instructions import matrix
from tools import rocm_toolchain
from tools.machine_code import amd_code

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CDNA = [name for name, target in emulator.TARGETS.items() if target.generation == 9]
# Architecture, dtype and the side of the matrix instruction. RDNA has one side, and none for fp32.
PRODUCTS = [
    (architecture, dtype, side)
    for architecture in emulator.TARGETS
    for dtype in DTYPES
    for side in (16, 32)
    if architecture in CDNA or (side == 16 and dtype != "fp32")
]
M, N, K = 64, 32, 64
TILE, HEAD_DIM = 32, 32
HIDDEN_POINTERS = [ctypes.c_void_p(), ctypes.c_void_p()]


def job(kernel, architecture, dtype, side, types, constants):
    return {
        "kernel": kernel,
        "architecture": architecture,
        "lanes": emulator.TARGETS[architecture].lanes,
        "types": types.replace("T", f"*{dtype}").split(),
        "constants": constants,
        "buffers": dtype == "bf16",
        "options": {"num_warps": 2, "matrix_instr_nonkdim": side},
        "output": f"{kernel}-{architecture}-{dtype}-{side}",
    }


def jobs():
    for product in PRODUCTS:
        yield job("matmul", *product, "T T *fp32", {"M": M, "N": N, "K": K})
    for architecture in emulator.TARGETS:
        for dtype in ("bf16", "fp16"):
            tile = {"TILE": TILE, "D": HEAD_DIM}
            yield job("causal_forward", architecture, dtype, 16, "T T T T *fp32 i32 fp32", tile)
            yield job("causal_backward", architecture, dtype, 16, "T T T T T *fp32 *fp32 *fp32 *fp32 i32 fp32", tile)


class Image:
    def __init__(self, folder, kernel, *variant):
        stem = folder / "-".join(map(str, (kernel, *variant)))
        (self.code,) = amd_code.code_objects(stem.with_suffix(".hsaco"))
        self.name, self.shape = kernel, json.loads(stem.with_suffix(".json").read_text())

    def __call__(self, grid, *arguments):
        kernel = emulator.Kernel(self.code, self.name)
        kernel.launch(grid, (self.shape["threads"],), [*arguments, *HIDDEN_POINTERS], self.shape["lds"])

    def uses(self, pattern):
        return any(re.match(pattern, line.text) for line in self.code.disassemble(self.name))


@pytest.fixture(scope="module")
def images(toolchain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    environment = {
        **os.environ,
        "PYTHONPATH": str(rocm_toolchain.triton_path(toolchain)),
        "TRITON_CACHE_DIR": str(toolchain / "triton-cache"),
    }
    command = [sys.executable, Path(__file__).parent / "kernels/compile_triton.py"]
    subprocess.run(command, input=json.dumps(list(jobs())), text=True, cwd=folder, env=environment, check=True)
    return folder


def small_integers(dtype):
    """Operands whose product is exact in every dtype, and that product."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-8, 9, shape, generator=generator).to(DTYPES[dtype]) for shape in ((M, K), (K, N)))
    return a, b, a.float() @ b.float()


@pytest.mark.parametrize(("architecture", "dtype", "side"), PRODUCTS)
def test_product_is_exact(images, architecture, dtype, side):
    matmul = Image(images, "matmul", architecture, dtype, side)
    assert matmul.uses(rf"v_(mfma|wmma)_f32_{side}x{side}x")
    if architecture == "gfx950" and dtype != "fp32":
        assert matmul.uses("ds_read_b64_tr_b16")
    a, b, expected = small_integers(dtype)
    out = torch.zeros(M, N)
    matmul((1,), a, b, out)
    assert torch.equal(out, expected)


def test_a_wrong_layout_is_noticed(images, architecture, monkeypatch):
    monkeypatch.setitem(matrix.ROWS_PER_TURN, emulator.TARGETS[architecture].generation, 2)
    a, b, expected = small_integers("fp16")
    out = torch.zeros(M, N)
    Image(images, "matmul", architecture, "fp16", 16)((1,), a, b, out)
    assert not torch.equal(out, expected)


@pytest.mark.parametrize("architecture", CDNA)
def test_only_gfx90a_flushes_denormal_operands(images, architecture):
    a, b, out = torch.full((M, K), 2.0**-20).half(), torch.ones(K, N).half(), torch.ones(M, N)
    Image(images, "matmul", architecture, "fp16", 16)((1,), a, b, out)
    assert out.unique().tolist() == [0 if architecture == "gfx90a" else K * 2.0**-20]


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_attention_forward_and_backward(images, architecture, dtype):
    heads, length, scale = 2, 75, HEAD_DIM**-0.5
    generator = torch.Generator().manual_seed(0)
    query, key, value, grad_out = torch.randn(4, heads, length, HEAD_DIM, generator=generator).to(DTYPES[dtype])
    out, lse, grads = torch.zeros_like(query), torch.zeros(heads, length), torch.zeros(3, *query.shape)
    grid, sizes = (-(-length // TILE), heads), (ctypes.c_int(length), ctypes.c_float(scale))
    Image(images, "causal_forward", architecture, dtype, 16)(grid, query, key, value, out, lse, *sizes)
    Image(images, "causal_backward", architecture, dtype, 16)(
        grid, query, key, value, out, grad_out, lse, *grads, *sizes
    )

    q, k, v = (tensor.double().requires_grad_() for tensor in (query, key, value))
    scores = (q @ k.mT * scale).masked_fill(torch.ones(length, length).triu(1).bool(), -torch.inf)
    exact = scores.softmax(-1) @ v
    torch.testing.assert_close(lse.double(), scores.logsumexp(-1), atol=1e-5, rtol=0)
    for actual, expected in zip((out, *grads), (exact, *torch.autograd.grad(exact, (q, k, v), grad_out)), strict=True):
        assert (actual - expected).abs().max() <= torch.finfo(query.dtype).eps * expected.abs().max()
