import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tools import audit, rocm_toolchain
from tools.config.toolchain import find_nvcc
from tools.machine_code import checks, nvidia
from tools.machine_code.kernel import Instruction, Kernel, main_loop

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).with_name("audited_kernels.cu")
# Whether 99 KB and four bytes fit, and the occupancy of 128 threads with 32 KB.
TARGETS = {
    "sm_80": (True, 4),
    "sm_120": (False, 3),
    "gfx942": (False, 1),
    "gfx950": (True, 2.5),
    "gfx1100": (False, 4),
}


def compiler(target):
    if target.startswith("sm"):
        if (nvcc := find_nvcc()) is None:
            pytest.skip("needs nvcc")
        return [nvcc, f"-gencode=arch={target.replace('sm', 'compute')},code={target}", "-Xcudafe=--diag_suppress=177"]
    prefix = rocm_toolchain.default_prefix()
    if not rocm_toolchain.is_installed(prefix):
        pytest.skip("needs the HIP toolchain: run `make test-rocm`")
    return [prefix / "llvm/bin/clang++", "-O2", "-x", "hip", f"--rocm-path={prefix}", f"--offload-arch={target}"]


@pytest.fixture(scope="module", params=TARGETS)
def compiled(request, tmp_path_factory):
    output = tmp_path_factory.mktemp(request.param) / "forward_float16_128_128.cu.o"
    subprocess.run([*compiler(request.param), "-c", SOURCE, "-o", output], check=True)
    return request.param, output


def test_each_planted_fault_is_found_and_nothing_else(compiled, capsys):
    target, path = compiled
    greedy_fits, occupancy = TARGETS[target]
    faults = sorted(audit.audit_build([path]))
    expected = {
        **({} if greedy_fits else {"greedy": "needs 101380 bytes of shared memory"}),
        "scalar_loop": "has no matrix instruction in a loop",
        "secretive": "uses dynamic shared memory and does not state its size",
        "spilling": r"spills 2\d\d bytes",
    }
    assert len(faults) == len(expected), faults
    for fault, (kernel, problem) in zip(faults, expected.items(), strict=True):
        assert re.match(f"forward_float16_128_128: {kernel} on {target} {problem}", fault)

    rows = {row.split()[-1]: row.split() for row in capsys.readouterr().out.splitlines()}
    assert "placeholder" not in rows
    registers, spills, shared, waves, loop, matrix, per_matrix = map(float, rows["sound"][2:-3])
    assert (spills, shared, waves, matrix, per_matrix) == (0, 32768, occupancy, 3, round(loop / 3, 1))
    assert 4 < registers < 80
    assert (rows["sound"][-3:-1] == ["-", "-"]) == target.startswith("sm")


@pytest.mark.parametrize("source", ["forward_float16_256_256", "forward_float16_128_128_full", "prefill_float16_64_64"])
def test_wide_heads_and_kernels_with_features_may_spill(compiled, tmp_path, source):
    faults = audit.audit_build([Path(shutil.copy(compiled[1], tmp_path / f"{source}.cu.o"))])
    assert faults
    assert not any("spills" in fault for fault in faults)


def test_an_architecture_with_only_placeholders_is_a_fault(tmp_path):
    source, output = tmp_path / "stub.cu", tmp_path / "backward_float16_64_64.cu.o"
    source.write_text("__global__ void backward_kernel() { __trap(); }")
    subprocess.run([*compiler("sm_80"), "-c", source, "-o", output], check=True)
    assert audit.audit_build([output]) == ["backward_float16_64_64: has no attention kernel for sm_80"]


def test_nothing_to_audit_is_a_fault(tmp_path):
    assert audit.audit_build([]) == ["there is no kernel to audit"]
    assert audit.audit_build([tmp_path / "forward_float16_64_64.cu.o"]) == ["forward_float16_64_64: not compiled"]


@pytest.mark.parametrize(("register", "faults"), [(16, []), (1, ["has an illegal instruction at 0x5790"])])
def test_a_copy_with_an_odd_descriptor_is_a_fault(register, faults):
    copy = nvidia.describe(
        nvidia.Line("5790", "", "LDGSTS", ".E.BYPASS.128", f"[R57+UR0], desc[UR{register}][R36.64], P3")
    )
    assert checks._resource_faults(Kernel("decode", "sm_90", 200, 0, 0, 0, 2, [copy]), spills=False) == faults


def program(text):
    """`m` multiplies, `.` is anything else, `e` ends, `?N` may jump to N, `!N` does, and `zN` does with no lane on."""
    return [
        Instruction(n, word == "m", False, False, int(word[1:]) if word[1:] else None, word[0] not in "!e")._replace(
            jumps_with_lanes=False if word[0] == "z" else None
        )
        for n, word in enumerate(text.split())
    ]


@pytest.mark.parametrize(
    ("text", "loop"),
    [
        (". m . m ?1 m m m e", (4, 2)),
        (". m . m m ?3 . ?1 e", (3, 2)),  # the inner of two
        (". m . ?2 m ?1 e", (5, 2)),  # an inner loop with no MMA does not count as one
        (". m ?1 m m . . ?3 m m ?8 e", (3, 2)),  # the most MMAs, then the fewest instructions
        ("?4 m m e . !1", None),  # a rare block that jumps back is no loop
        (". m ?5 ?1 e . !3", (5, 1)),  # but it is part of the loop that it returns to
    ],
)
def test_main_loop(text, loop):
    found = main_loop(program(text))
    assert (found and (found.instructions, found.matrix_instructions)) == loop


@pytest.mark.parametrize(
    ("text", "turn"),
    [
        (". m ?5 . . m ?1 e", [1, 2, 5, 6]),  # past a mask
        (". ?3 m . m ?1 e", [1, 2, 3, 4, 5]),  # but never past an MMA
        (". m . ?2 m ?1 e", [1, 2, 3, 4, 5]),  # once through an inner loop
        (". m z5 . . m ?1 e", [1, 2, 3, 4, 5, 6]),  # through code that only some lanes run
    ],
)
def test_a_turn_is_the_shortest_way_round_that_runs_every_mma(text, turn):
    assert [each.address for each in main_loop(program(text)).turn] == turn
