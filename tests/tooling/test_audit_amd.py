"""What the audit reads from AMD's instructions: the load on each unit, and a lost wait."""

import pytest

from tools.machine_code import amd, amd_limits
from tools.machine_code.amd_code import Line
from tools.machine_code.amd_cycles import cycles_of
from tools.machine_code.kernel import Instruction, Kernel, Loop
from tools.targets import GPUS, supported_architectures


def loop_of(target, **counts):
    turn = [
        Instruction(0, "mfma" in name, False, False, None, True, cycles=cycles_of(name, GPUS[target]))
        for name, count in counts.items()
        for _ in range(count)
    ]
    return Loop(len(turn), sum(each.is_matrix for each in turn), turn)


def test_loads_of_a_loop_worked_by_hand():
    # 256 cycles of MFMA. The port has 16 * 4 + 44 * 4 + 4 * 16, and each of four SIMDs moves 4.5 KB.
    loop = loop_of(
        "gfx942", v_mfma_f32_16x16x16_bf16=16, v_fma_f32=44, v_exp_f32_e32=4, ds_read2_b64=4, ds_write_b64=1, s_nop=9
    )
    assert loop.loads == (304 / 256, 144 / 256)


@pytest.mark.parametrize(
    ("target", "mnemonic", "cycles"),
    [
        ("gfx90a", "v_mfma_f32_16x16x16bf16_1k", (32, 4, 0)),
        ("gfx90a", "v_mfma_f32_16x16x4f32", (32, 4, 0)),
        ("gfx942", "v_mfma_f32_32x32x8_f16", (32, 4, 0)),
        ("gfx950", "v_mfma_f32_16x16x32_bf16", (16, 8, 0)),
        ("gfx1100", "v_wmma_f32_16x16x16_bf16", (32, 1, 0)),
        ("gfx942", "ds_read_u16", (0, 0, 8)),  # as much as a word
        ("gfx942", "ds_read_b128", (0, 0, 32)),
        ("gfx950", "ds_read_b128", (0, 0, 16)),
        ("gfx950", "ds_read_b64_tr_b16", (0, 0, 8)),
        ("gfx950", "ds_read2_b64", (0, 0, 32)),
        ("gfx950", "ds_write_b128", (0, 0, 32)),
        ("gfx1201", "ds_load_2addr_b64", (0, 0, 8)),
    ],
)
def test_cycles(target, mnemonic, cycles):
    assert cycles_of(mnemonic, GPUS[target]) == cycles


@pytest.mark.parametrize("target", supported_architectures("hip"))
def test_every_target_has_rates(target):
    assert cycles_of("v_exp_f32", GPUS[target]).port > 0


@pytest.mark.parametrize(
    ("waves", "vector", "reads", "faults"),
    [
        (2, 48, 4, []),
        (1, 48, 4, ["runs 1 waves on a SIMD, and must run 2"]),
        (2, 64, 4, ["loads the vector port by 1.25; the limit is 1.10"]),
        (2, 48, 6, ["loads the LDS by 0.75; the limit is 0.60"]),
    ],
)
def test_a_loop_that_falls_back_is_a_fault(waves, vector, reads, faults):
    loop = loop_of("gfx942", v_mfma_f32_16x16x16_bf16=16, v_fma_f32=vector, ds_read_b128=reads)
    kernel = Kernel("forward", "gfx942", 200, 0, 0, 0, waves, loop.turn)
    assert amd_limits.find_faults("forward_bfloat16_128_128", kernel, loop) == faults


@pytest.mark.parametrize(
    ("between", "addresses"), [("s_waitcnt vmcnt(0) lgkmcnt(0)", []), ("s_waitcnt lgkmcnt(0)", [0]), ("s_nop 0", [0])]
)
def test_a_write_back_must_be_waited_for(between, addresses):
    texts = ["buffer_wbl2 sc1", between, "global_atomic_add v0, v1, v2, s[0:1] sc0"]
    assert amd.unawaited_write_backs([Line(4 * n, 4, text) for n, text in enumerate(texts)]) == addresses
