import subprocess

import pytest

from tools import audit
from tools.config.toolchain import find_nvcc
from tools.native import ROOT

CLEAN = """\
ptxas info    : 0 bytes gmem
ptxas info    : Compiling entry function 'light' for 'sm_90a'
ptxas info    : Function properties for light
    16 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 168 registers, used 0 barriers
"""
SPILLING_CALLEE = """\
ptxas info    : Function properties for callee
    24 bytes stack frame, 8 bytes spill stores, 12 bytes spill loads
"""
SERIALIZED = (
    "ptxas info    : (C7511) Potential Performance Loss: wgmma.mma_async instructions are serialized due to "
    "insufficient register resources for the wgmma pipeline in the function 'light'"
)
FAULTY_KERNELS = """
extern "C" __global__ void __launch_bounds__(1024, 2) heavy(volatile float* data) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = data[i + threadIdx.x];
#pragma unroll
  for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
}
extern "C" __global__ void uncapped() { asm volatile("setmaxnreg.inc.sync.aligned.u32 240;"); }
"""


def compiled(folder, log, name="kernel"):
    (folder / f"{name}.cu.o").touch()
    (folder / f"{name}.cu.o.log").write_text(log)
    return [folder / f"{name}.cu.o"]


def test_a_clean_kernel_passes_and_its_registers_are_printed(tmp_path, capsys):
    assert audit.audit(compiled(tmp_path, CLEAN)) == []
    assert capsys.readouterr().out.splitlines()[1].split() == ["kernel", "168", "16", "0", "light"]


@pytest.mark.parametrize(
    ("log", "fault"),
    [
        (CLEAN + SPILLING_CALLEE, "kernel: callee spills 12 bytes"),
        (f"{SERIALIZED}\n{CLEAN}", f"kernel: {SERIALIZED}"),
        ("", "the logs report no kernel"),
    ],
)
def test_faults(tmp_path, log, fault):
    assert audit.audit(compiled(tmp_path, log)) == [fault]


def test_a_feature_set_past_plain_may_spill_only_a_little(tmp_path):
    assert audit.audit(compiled(tmp_path, CLEAN + SPILLING_CALLEE, "kernel_masked")) == []
    assert audit.audit(compiled(tmp_path, CLEAN + SPILLING_CALLEE, "prefill_plain")) == []  # it has every feature
    heavy = CLEAN + SPILLING_CALLEE.replace("12 bytes", "132 bytes")
    assert audit.audit(compiled(tmp_path, heavy, "kernel_full")) == ["kernel_full: callee spills 132 bytes"]


def test_an_object_that_was_not_compiled_is_a_fault(tmp_path):
    assert audit.audit([*compiled(tmp_path, CLEAN), tmp_path / "other.cu.o"]) == ["other: not compiled"]


def test_faults_are_found_in_what_this_nvcc_prints(tmp_path):
    if (nvcc := find_nvcc()) is None:
        pytest.skip("needs nvcc")
    source, output = tmp_path / "faulty.cu", tmp_path / "faulty.cu.o"
    source.write_text(FAULTY_KERNELS)
    flags = ["-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v", "-cubin", source, "-o", output]
    subprocess.run(["sh", ROOT / "tools" / "keep_log.sh", nvcc, *flags], check=True)
    spill, ignored = audit.audit([output])
    assert "heavy spills" in spill
    assert "'setmaxnreg' ignored" in ignored
