"""The emulator can fail: each kernel is right as written, and caught with a bug planted."""

import ctypes

import pytest
import torch

from tests import emulator
from tests.emulator import Fault, OutOfBounds, Race, Uninitialised, Unsupported

THREADS = 128


@pytest.fixture(scope="module")
def launch(build_library):
    library = build_library("planted_bugs")

    def launch(kernel, source, out, bug=0, blocks=1, dynamic_lds=0):
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (source, out))
        return getattr(library, f"launch_{kernel}")(*pointers, len(source), bug, blocks, dynamic_lds)

    return launch


def test_mirror_is_right_over_several_batches(launch, architecture):
    blocks, count = 70, 70 * THREADS - 9
    with emulator.Device(architecture) as device:
        source, out = torch.arange(float(count)), torch.empty(count)
        assert out.isnan().all()
        assert launch("mirror", source, out, blocks=blocks) == 0
    tiles = torch.nn.functional.pad(source, (0, 9)).view(blocks, THREADS)
    assert torch.equal(out, (tiles + tiles.flip(1)).flatten()[:count])
    (record,) = device.launches
    assert "mirror" in record.name
    assert (record.grid, record.block, record.lds_bytes) == ((blocks, 1, 1), (THREADS, 1, 1), 4 * THREADS)


@pytest.mark.parametrize(
    ("bug", "fault", "message"),
    [
        (1, OutOfBounds, "offset 800 from the nearest, which has 800 bytes.*global_load"),
        (2, Uninitialised, "offset 308"),
        (3, Race, "ds_(write|store).*ds_(read|load)"),
        (4, OutOfBounds, "offset 512 of 512 bytes of LDS"),
        (5, Race, "ds_(write|store).*ds_(read|load)"),
        (6, Race, "ds_(write|store).*ds_(write|store)"),
        (7, OutOfBounds, "offset -4 from the nearest.*global_store"),
        (8, Fault, "trapped"),
        (9, Unsupported, "s_sethalt"),
    ],
)
def test_planted_bug_is_caught(launch, architecture, bug, fault, message):
    with pytest.raises(fault, match=f"{message}.*mirror.* on {architecture}"), emulator.Device(architecture):
        status = launch("mirror", torch.arange(200.0) ** 2, torch.empty(200), bug, blocks=2)
    assert status != 0, "the host code must hear of it too"


def test_scratch_has_bounds(launch, architecture):
    with emulator.Device(architecture):
        source, out = torch.arange(float(THREADS)), torch.empty(THREADS)
        launch("private_lookup", source, out)
    assert torch.equal(out, source * (source % 40))
    with pytest.raises(OutOfBounds, match="scratch"), emulator.Device(architecture):
        launch("private_lookup", source, out, bug=1)


@pytest.mark.parametrize("bug", [0, 1])
def test_a_32_lane_reduction_is_wrong_on_64_lanes(launch, architecture, bug):
    with emulator.Device(architecture) as device:
        source, out = torch.arange(float(THREADS)), torch.empty(THREADS)
        launch("wave_sum", source, out, bug)
    lanes = device.target.lanes
    assert torch.equal(out, source.view(-1, lanes).sum(1).repeat_interleave(lanes)) == (not bug or lanes == 32)


def test_blocks_may_wait_for_each_other_but_not_for_ever(launch, architecture):
    with emulator.Device(architecture):
        out = torch.zeros(2)
        launch("take_turns", out, out, blocks=3)
    assert out.tolist() == [3, 210]
    with pytest.raises(Fault, match="deadlock"), emulator.Device(architecture, instruction_limit=5000):
        launch("take_turns", out, out.zero_(), bug=1, blocks=3)


def test_only_declared_memory_is_device_memory(launch):
    older = torch.arange(2.0 * THREADS)
    with pytest.raises(OutOfBounds), emulator.Device("gfx942"):
        launch("mirror", older, torch.empty(2 * THREADS), blocks=2)
    with pytest.raises(OutOfBounds), emulator.Device("gfx942") as device:
        device.declare(older[:-1])
        launch("mirror", older, torch.empty(2 * THREADS), blocks=2)
    with emulator.Device("gfx942") as device:
        device.declare(older)
        assert launch("mirror", older, torch.empty(2 * THREADS), blocks=2) == 0


@pytest.mark.parametrize(("shape", "message"), [({"blocks": 0}, "grid"), ({"dynamic_lds": 160 * 1024}, "bytes of LDS")])
def test_an_impossible_launch_is_refused(launch, architecture, shape, message):
    with pytest.raises(Fault, match=message), emulator.Device(architecture):
        launch("mirror", torch.zeros(1), torch.zeros(1), **shape)


def test_there_is_no_device_outside_the_block(launch):
    hip_error_no_device = 100
    assert launch("mirror", torch.zeros(1), torch.zeros(1)) == hip_error_no_device
