import pytest

from tools.machine_code import nvidia, wgmma

SCORES = "HGMMA.64x128x16.F32.BF16 R88, gdesc[UR16], RZ, !UPT, gsb0"
OUTPUT = "HGMMA.64x128x16.F32.BF16 R24, R152, gdesc[UR8].tnspB, R24, gsb0"
WAIT_FOR_ALL, WAIT_FOR_OLDER = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
WRITE = "FFMA R155, R88, UR26, -R6"


@pytest.mark.parametrize(
    ("code", "faulty"),
    [
        ([OUTPUT, WRITE, WAIT_FOR_ALL], [1]),
        ([OUTPUT, WAIT_FOR_ALL, WRITE], []),
        ([OUTPUT, "FFMA R156, R152, UR26, -R6", "STS [R152], R153", "BAR.ARV R152, 0x100", WAIT_FOR_ALL], []),
        ([SCORES, OUTPUT, WAIT_FOR_OLDER, WRITE], [3]),
        ([OUTPUT, SCORES, WAIT_FOR_OLDER, WRITE], []),
        ([OUTPUT.removesuffix(", gsb0"), "SHFL.BFLY PT, R152, R2, 0x1, 0x1f"], [1]),
        ([OUTPUT, "@P0 BRA 0x30", WAIT_FOR_ALL, WRITE], [3]),
        ([WRITE, OUTPUT, "@P0 BRA 0x0", WAIT_FOR_ALL], [0]),
        ([OUTPUT, "BRA 0x30", WRITE, WAIT_FOR_ALL], []),
    ],
)
def test_a_write_is_a_fault_if_some_path_reaches_it_before_the_wait(code, faulty):
    text = "".join(f"    /*{16 * index:04x}*/    {line} ;\n" for index, line in enumerate([*code, "EXIT"]))
    (lines,) = nvidia.parse_listings(f"Function : kernel\n{text}").values()
    assert wgmma.overwritten_operands(lines) == [16 * index for index in faulty]
