"""The compiler of Triton images. It is tested here because the pinned toolchain holds Triton."""

import json
import subprocess
import zlib
from dataclasses import replace

import pytest

from aotriton import tiles
from tools import BuildError, rocm_toolchain
from tools.targets import supported_architectures
from tools.triton_build import images

FORWARD = tiles.Tile("forward", rows=64, step=32, warps=4, stages=2, columns=64)


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Builds one image set of these tiles for sm_90, and gives each file's time stamp."""

    def run(*chosen, patterns=("*",)):
        monkeypatch.setattr(images, "image_sets", lambda name: [tiles.ImageSet(name, "float16", 64, chosen)])
        return {path.name: path.stat().st_mtime_ns for path in images.build(["sm_90"], patterns, tmp_path, jobs=1)}

    return run


def test_only_changed_images_are_compiled_again(build):
    query = replace(FORWARD, kernel="query_gradient")
    first = build(FORWARD, query)
    assert build(FORWARD, query) == first
    second = build(replace(FORWARD, step=16), query)
    assert [name for name in first if first[name] != second[name]] == ["float16_64_forward.z", "manifest.json"]


def test_an_nvidia_image_is_pipelined_and_matches_its_manifest(build, toolchain, tmp_path):
    build(FORWARD)
    (entry,) = json.loads((tmp_path / "sm_90/manifest.json").read_text())["image_sets"][0]["images"]
    cubin = tmp_path / "forward.cubin"
    cubin.write_bytes(zlib.decompress((tmp_path / "sm_90" / entry["file"]).read_bytes()))
    cuobjdump = rocm_toolchain.triton_path(toolchain) / "triton/backends/nvidia/bin/cuobjdump"
    listing = subprocess.run([cuobjdump, "-sass", "-elf", cubin], capture_output=True, text=True, check=True).stdout
    assert "LDGSTS.E.BYPASS.128" in listing
    assert "HGMMA" in listing
    assert listing.count("EIATTR_KPARAM_INFO") == len(entry["arguments"])
    assert entry["arguments"][-2:] == ["global_scratch:pointer", "profile_scratch:pointer"]


def test_a_tile_too_large_for_shared_memory_stops_the_build(build, capfd):
    with pytest.raises(BuildError, match="compiling sm_90/float16_64_forward failed"):
        build(replace(FORWARD, stages=32, inner_loop=False))
    assert "bytes of shared memory, and may have 232448 on sm_90" in capfd.readouterr().err


def test_a_choice_of_no_variant_names_those_there_are(build):
    with pytest.raises(BuildError, match=r"matches nothing; .* float16_64"):
        build(FORWARD, patterns=["fp16"])


@pytest.mark.parametrize("name", [*supported_architectures("cuda"), *supported_architectures("hip")])
def test_every_architecture_has_tiles_for_each_dtype_at_any_head_dim(name):
    widest = {image_set.dtype for image_set in tiles.image_sets(name) if image_set.head_dim == tiles.MAX_HEAD_DIM}
    assert widest == set(tiles.DTYPES)
