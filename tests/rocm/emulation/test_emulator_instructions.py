"""The emulator's instructions against oracles that do not share its code: the host processor, and index arithmetic."""

import ctypes

import numpy as np
import pytest
import torch

from tests import emulator
from tests.emulator.instructions.decode import Instruction, build_step

THREADS, MOST_CASES = 128, 96
EDGES = [0, 1, 31, 32, 0xFFFF, 0x8000, 0x7FFFFFFF, 0x80000001, 0xFFFFFFFE]


def make_inputs():
    generator = np.random.default_rng(0)
    words = generator.integers(0, 1 << 32, (THREADS, 4), np.uint32)
    words[:32] = generator.choice(EDGES, (32, 4))
    return words


INPUTS = make_inputs()
A, B = INPUTS[:, 0], INPUTS[:, 1]


@pytest.fixture(scope="module")
def library(build_library):
    return build_library(
        "instructions", "--rtlib=compiler-rt", "-Xarch_device", "-mllvm=-amdgpu-atomic-optimizer-strategy=DPP"
    )


@pytest.fixture
def run(library, architecture):
    def run(kernel):
        with emulator.Device(architecture):
            tensors = torch.from_numpy(INPUTS).clone(), torch.zeros(THREADS, MOST_CASES, dtype=torch.uint32)
            getattr(library, f"launch_{kernel}")(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors))
        return tensors[1].numpy()

    return run


@pytest.mark.parametrize("kernel", ["per_lane", "per_wave"])
def test_arithmetic_has_the_bits_of_the_host(run, kernel):
    expected = run("on_host")
    assert expected.any(0).sum() > 70
    wrong_cases = np.flatnonzero((run(kernel) != expected).any(0))
    assert wrong_cases.tolist() == []


def cross_lane_expectations(lanes):
    thread = np.arange(THREADS)
    first, in_row = thread - thread % lanes, thread % 16
    return {
        "shfl_xor": A[thread ^ 5],
        "shfl": A[first + B % 32],
        "permute": A[thread ^ 9],
        "swizzle swap": A[thread ^ 16],
        "swizzle quad": A[thread ^ 3],
        "swizzle mask": A[(thread | 1) ^ 6],
        "quad_perm": A[thread ^ 1],
        "row_shr": np.where(in_row >= 3, np.roll(A, 3), B),
        "row_shl": np.where(in_row < 14, np.roll(A, -2), 0),
        "row_ror": np.where((thread & 16 != 0) & (in_row < 8), np.roll(A.reshape(-1, 16), 4, 1).ravel(), B),
        "row_mirror": B + A.reshape(-1, 16)[:, ::-1].ravel(),
        "readfirstlane": A[first],
        "readlane": A[first + 19],
        "ballot": (A % 2).reshape(-1, lanes).sum(1).repeat(lanes),
        "permlane": A[thread ^ 16],
    }


def test_cross_lane_moves(run, architecture):
    expectations = cross_lane_expectations(emulator.TARGETS[architecture].lanes)
    for (name, expected), actual in zip(expectations.items(), run("cross_lane").T, strict=False):
        assert actual.tolist() == expected.tolist(), name


def test_atomics(run):
    out, added = run("atomics").ravel(), A % 256
    sums = [(A >> 24)[np.equal(A % 2, parity)].sum() for parity in (0, 1)]
    assert out[:2].tolist() == [added.sum(), A.max()]
    assert out[2:4].view(np.float32).tolist() == out[4:6].tolist() == sums
    # Whatever the order of the threads, each must have found what the one before it left.
    found = out[MOST_CASES : MOST_CASES + THREADS]
    assert sorted([*found, added.sum()]) == sorted([0, *(found + added)])


def test_buffer_descriptors_clip(run):
    assert run("buffers").ravel()[:THREADS].tolist() == [*(INPUTS.ravel()[:100] + 1), *[1] * 20, *[0] * 8]


def test_loads_straight_into_lds(run):
    assert run("through_lds").ravel()[: INPUTS.size].tolist() == INPUTS[::-1].ravel().tolist()


def test_three_dimensional_launch_with_a_partial_wave(run):
    expected = [4 << 16 | block << 8 | thread for block in range(24) for thread in range(105)]
    assert run("coordinates").ravel()[: len(expected) + 1].tolist() == [*expected, 0]


@pytest.mark.parametrize(
    "text",
    [
        "v_cubeid_f32 v0, v1, v2, v3",
        "v_add_f32_e32 v0, v1, v2 wait_exp:1",
        "v_add_f32_e64 v0, v1, v2 op_sel:[1,0,0]",
        "v_add_u32_e64 v0, -v1, v2",
        "v_mov_b32_e32 v0, src_pops_exiting_wave_id",
        "v_mfma_f32_32x32x8_f16 a[0:15], v[0:1], v[2:3], 0 blgp:1",
        "v_mfma_f32_32x32x4f16 a[0:31], v[0:1], v[2:3], 0",
        "buffer_load_dword v0, v1, s[0:3], 0 idxen",
        "ds_read_b32 v0, v1 gds",
    ],
)
def test_what_is_not_understood_is_refused(text):
    with pytest.raises(emulator.Unsupported):
        build_step(Instruction(text, emulator.TARGETS["gfx942"]))
