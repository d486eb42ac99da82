"""The emulator can fail: each kernel is right as written, and caught with a bug planted."""

import ctypes
from pathlib import Path

import pytest
import torch

from tests import emulator
from tests.emulator import Fault, OutOfBounds, Race, Uninitialised, Unsupported
from tools.machine_code import amd_code

THREADS = 128


@pytest.fixture(scope="module")
def library(build_library):
    return build_library("planted_bugs")


@pytest.fixture
def launch(library):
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


def test_equal_writes_are_no_race_unless_an_atomic_may_come_between(launch, architecture):
    with emulator.Device(architecture):
        source, out = torch.eye(THREADS)[77].clone(), torch.empty(THREADS)
        launch("any_set", source, out)
    assert out.unique().tolist() == [1]
    with pytest.raises(Race, match="ds_or"), emulator.Device(architecture):
        launch("any_set", source.zero_(), out, bug=1)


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


def test_a_memset_has_bounds():
    memset = emulator.load_runtime().hipMemsetAsync
    with pytest.raises(OutOfBounds, match="memset"), emulator.Device("gfx942"):
        out = torch.ones(4)
        memset(ctypes.c_void_p(out.data_ptr()), 0, ctypes.c_size_t(8), None)
        memset(ctypes.c_void_p(out.data_ptr()), 0, ctypes.c_size_t(17), None)
    assert out.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("packed", [False, True])
def test_a_module_runs_only_on_its_own_architecture(library, packed):
    (code,) = (code for code in amd_code.code_objects(Path(library._name)) if code.architecture == "gfx1201")
    (name,) = (name for name in code.kernels if "mirror" in name)

    def run(architecture, name):
        with emulator.Device(architecture):
            tensors = torch.arange(float(THREADS)), torch.zeros(THREADS)
            pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)
            return library.launch_from_image(code.image, name.encode(), *pointers, packed), tensors[1].unique().tolist()

    hip_error_not_found = 500
    assert run("gfx1201", name) == (0, [THREADS - 1])
    assert run("gfx1201", "absent") == (hip_error_not_found, [0])
    with pytest.raises(Fault, match="module for gfx1201 was launched on gfx1100"):
        run("gfx1100", name)


def test_each_kind_of_device_has_its_own_ordinal(library):
    text, ordinals = ctypes.create_string_buffer(100), []
    for architecture, units, lanes in (("gfx90a:sramecc+:xnack-", 104, 64), ("gfx1100", 48, 32), ("gfx1100", 40, 32)):
        with emulator.Device(architecture, compute_units=units):
            ordinals.append(library.describe_device(text, ctypes.c_size_t(len(text))))
        assert text.value.decode() == f"{architecture} {units} {lanes}"
    assert len(set(ordinals)) == 3


def test_unsupported_instructions_are_listed_without_running(library):
    for code in amd_code.code_objects(Path(library._name)):
        assert emulator.unsupported_instructions(code) == ["unknown instruction: s_sethalt 1"]
