import pytest

from tools import audit
from tools.instances import units
from tools.instances.libraries import LIBRARIES
from tools.machine_code import checks, nvidia
from tools.machine_code.kernel import Instruction, Kernel

CUDA = next(library for library in LIBRARIES if library.name == "cuda")
LOOP = [Instruction(0, True, False, False, None, True), Instruction(1, False, False, False, 0, True)]


def symbol(head_dim):
    return f"_ZN7attnmux8portable14forward_kernelINS_7Float16ENS0_12ForwardTilesILNS_4arch6FamilyE2ELi{head_dim}EEEEEvv"


def included(text):
    return [line.split('"')[1].removesuffix(".cu") for line in text.splitlines()]


@pytest.mark.parametrize("library", [each for each in LIBRARIES if not each.has_images], ids=lambda each: each.name)
def test_every_instance_is_in_one_unit(library):
    names = [name for text in units.unit_files(library).values() for name in included(text)]
    assert sorted(names) == sorted(units.instance_names(library))


def test_only_narrows_the_units_that_it_reaches_and_leaves_the_rest():
    whole, narrow = units.unit_files(CUDA), units.unit_files(CUDA, ["forward_*_64_64"])
    assert included(narrow["units/forward_plain.cu"]) == ["forward_bfloat16_64_64", "forward_float16_64_64"]
    assert [name for name in whole if whole[name] != narrow[name]] == ["units/forward_plain.cu"]


@pytest.mark.parametrize(
    ("mangled", "unit", "instance"),
    [
        (
            "INS_8BFloat16ENS0_12ForwardTilesILi192ELi128ELNS_10FeatureSetE1E",
            "forward_masked",
            "bfloat16_192_128_masked",
        ),
        ("kernelINS0_11DecodeTilesILNS_4arch6FamilyE2ENS_6Float8ELi64ELi8EE", "decode_plain", "float8_64_64"),
        ("kernelINS_7Float16ENS0_12PrefillTilesILNS_4arch6FamilyE2ELi576ELi512EEE", "prefill_plain", "float16_576_512"),
        ("backward_prepare_kernelINS_7Float16ELi64ELi128ELi128EEE", "backward_full", "full"),
    ],
)
def test_a_kernel_is_traced_to_its_instance(mangled, unit, instance):
    assert units.instance_of(mangled, unit) == f"{unit.partition('_')[0]}_{instance}"


def test_the_audit_judges_each_instance_of_a_unit_by_itself(tmp_path, monkeypatch):
    source = "generated/cuda/units/forward_plain.cu"
    output = tmp_path / "CMakeFiles/attnmux_cuda.dir" / f"{source}.o"
    for path in (tmp_path / source, output):
        path.parent.mkdir(parents=True)
        path.write_text(units.unit_files(CUDA, ["*_float16_*"])["units/forward_plain.cu"])
    widths = (checks.LARGEST_SPILL_FREE_HEAD_DIM, 256)
    spilling = [Kernel(symbol(width), "sm_80", 255, 8, 0, 1024, 1, LOOP) for width in widths]
    monkeypatch.setattr(nvidia, "read_kernels", lambda path: spilling)
    absent, spill = audit.audit_build([output])
    assert absent == "forward_float16_64_64: holds no kernel"
    assert spill.startswith("forward_float16_128_128: ")
    assert spill.endswith("spills 8 bytes")
    assert audit.audit_build([output], ["*_256"]) == []
