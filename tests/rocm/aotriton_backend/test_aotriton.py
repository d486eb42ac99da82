"""The `aotriton` as shipped, from the public call through the launcher to AMD machine code, under emulation."""

import json
import math
import shutil
import sys
import zlib

import pytest
import torch
from checks import check, check_forward, check_out, run
from inputs import PEAKED, in_layout, make_grad_out, make_qkv, normal, small_integers
from targets import Target, wide_fused_call
from variants import check_variants

import attnmux
from aotriton import tiles
from attnmux.backends import _device, _registry
from attnmux.backends._native.aotriton import Aotriton
from tests import emulator
from tests.accuracy.dense import test_long_calls as long_calls
from tools.triton_build import images

AOTRITON = Target("cpu", "aotriton", wide_fused_call, is_default=True)
on_one_target = pytest.mark.parametrize("architecture", ["gfx942"])
on_each_wave_size = pytest.mark.parametrize("architecture", ["gfx942", "gfx1201"])


@pytest.fixture
def install(architecture, monkeypatch):
    """Puts a backend in place on an emulated GPU, which the dispatcher takes the CPU for."""

    def put(backend):
        monkeypatch.setitem(_registry.BACKENDS, "aotriton", backend)
        attnmux.backends.enable("aotriton")  # forgets the choices made so far

    monkeypatch.setattr(_device, "architecture", lambda device: architecture)
    yield put
    attnmux.backends.enable("aotriton")


@pytest.fixture
def gpu(aotriton_backend, install, architecture):
    install(aotriton_backend)
    with emulator.Device(f"{architecture}:xnack-") as device:
        yield device
    assert "triton" not in sys.modules


def launched(device):
    return [launch.name for launch in device.launches]


def every_image_set():
    for architecture in emulator.TARGETS:
        for image_set in filter(lambda each: not each.has_features, tiles.image_sets(architecture)):
            marks = [] if images.is_chosen(image_set, images.EMULATED_PATTERNS) else [pytest.mark.exhaustive]
            yield pytest.param(architecture, image_set, id=f"{architecture}-{image_set.name}", marks=marks)


@pytest.mark.parametrize(("architecture", "image_set"), list(every_image_set()))
def test_training_with_ragged_lengths_and_grouped_heads(gpu, image_set):
    # Long enough for both loops of every kernel, where there are two.
    queries, keys = (135, 203) if image_set.tiles[0].inner_loop else (70, 77)
    sizes = {"keys": keys, "kv_heads": 1, "dtype": getattr(torch, image_set.dtype), "score_std": PEAKED}
    qkv = make_qkv(AOTRITON, (1, 2, queries, image_set.head_dim), **sizes)
    check(AOTRITON, *qkv, is_causal=True, causal_align="bottom_right", enable_gqa=True, return_lse=True)
    kernels = {tile.kernel for tile in image_set.tiles}
    if "stage_scores" in kernels:
        assert launched(gpu) == ["stage_scores", "forward", "row_deltas", "stage_scores", "stage_products"]
    else:
        assert launched(gpu)[:2] == ["forward", "query_gradient"]
        assert len(gpu.launches) == len(kernels - {"jvp", "merge_splits"})


def test_a_window_with_an_edge_on_each_side_and_rows_with_no_key(gpu):
    qkv = make_qkv(AOTRITON, (1, 1, 430, 64), keys=400)
    results = check(AOTRITON, *qkv, window=(210, 9), causal_align="bottom_right", return_lse=True)
    assert results["lse"][..., :21].isneginf().all()


@pytest.mark.parametrize("layout", ["aligned_rows", "odd_rows"])
def test_views_among_nan_with_unequal_head_dims(gpu, layout):
    qkv = make_qkv(AOTRITON, (2, 3, 37, 20), keys=75, value_dim=72, dtype=torch.float16)
    views = [in_layout(tensor, layout) for tensor in qkv]
    check(AOTRITON, *views, grad_out=in_layout(make_grad_out(qkv[0], qkv[2]), layout))
    check_out(AOTRITON, *views, layout)


@on_one_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("head_dim", "value_dim"), [(300, 9), (24, 264)])
def test_wide_heads_of_unequal_dims(gpu, dtype, head_dim, value_dim):
    check(AOTRITON, *make_qkv(AOTRITON, (2, 1, 20, head_dim), keys=40, value_dim=value_dim, dtype=dtype))


@on_each_wave_size
@pytest.mark.parametrize("scale", [-0.3, 0.0, 1e-42, 4.0])
def test_any_finite_scale(gpu, scale):
    check(AOTRITON, *make_qkv(AOTRITON, (1, 2, 140, 8), keys=150), window=(130, 70), scale=scale)


@on_each_wave_size
def test_huge_scores_pick_one_value_and_send_it_the_whole_gradient(gpu):
    query = normal(1, 2, 140, 64, device="cpu")
    query[:, 1] *= 1e6  # a query is nearest itself; the other head takes the folded loops meanwhile
    value, grad_out = normal(2, 1, 2, 140, 64, device="cpu", seed=7)
    results = run(AOTRITON, grad_out, query=query, key=query, value=value)
    assert torch.equal(results["out"][:, 1], value[:, 1])
    assert torch.equal(results["grad_value"][:, 1], grad_out[:, 1])


def test_one_key_has_no_score_gradient(gpu):
    query, key, value = make_qkv(AOTRITON, (1, 2, 70, 64), keys=1, score_std=PEAKED)
    results = check(AOTRITON, query, key, small_integers(value), grad_out=small_integers(make_grad_out(query, value)))
    assert not results["grad_query"].any()
    assert not results["grad_key"].any()


def test_nan_in_a_query_spoils_that_row_alone(gpu):
    query, key, value = make_qkv(AOTRITON, (1, 1, 20, 64))
    query[0, 0, 7, 5] = math.nan
    spoiled = AOTRITON.attend(query, key, value).isnan().sum(-1).flatten()
    assert spoiled.tolist() == [64 * (row == 7) for row in range(20)]


@on_one_target
def test_one_query_packs_its_group_of_heads(gpu):
    check_forward(AOTRITON, *make_qkv(AOTRITON, (2, 6, 1, 64), keys=70, kv_heads=2), enable_gqa=True, return_lse=True)
    assert gpu.launches[0].grid[0] == 4


@on_one_target
def test_more_keys_than_one_sum_may_hold(gpu):
    query, key, value = make_qkv(AOTRITON, (1, 1, 5, 8), keys=2**13 + 70, dtype=torch.float32)
    query[..., 0], key[..., 0] = torch.linspace(-1, 1, 5), torch.linspace(-30, 30, key.shape[2])
    check(AOTRITON, query, key, value, return_lse=True)
    assert launched(gpu) == ["forward", "merge_splits"] + 2 * ["query_gradient"] + ["key_value_gradients"]


@on_one_target
@pytest.mark.parametrize(("compute_units", "keys"), [(1, 2**13 + 70), (2, 2**14 + 70)], ids=["whole", "split"])
def test_forward_carries_its_sums_between_launches(aotriton_backend, install, architecture, compute_units, keys):
    install(aotriton_backend)
    with emulator.Device(f"{architecture}:xnack-", compute_units=compute_units) as gpu:
        query, key, value = make_qkv(AOTRITON, (1, 1, 5, 8), keys=keys, dtype=torch.float32)
        query[..., 0], key[..., 0] = torch.linspace(-1, 1, 5), torch.linspace(-30, 30, keys)
        check_forward(AOTRITON, query, key, value, return_lse=True)
    assert launched(gpu) == ["forward", "forward", "merge_splits"][: compute_units + 1]


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_dim", "keys"),
    [("gfx942", torch.float32, 136, 400), ("gfx1100", torch.float32, 16, 500), ("gfx950", torch.bfloat16, 64, 1300)],
    ids=str,
)
def test_few_tiles_split_their_keys(gpu, dtype, head_dim, keys):
    check_variants(AOTRITON, *long_calls.few_tiles(dtype, head_dim, keys))
    assert [name for name in launched(gpu) if name != "stage_scores"][-4:] == 2 * ["forward", "merge_splits"]


@on_one_target
def test_splits_of_the_largest_values_do_not_overflow(gpu):
    long_calls.test_splits_of_the_largest_values_do_not_overflow(AOTRITON, torch.float32, keys=300)
    assert launched(gpu)[-1] == "merge_splits"


@on_one_target
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "launches"),
    [(2, 1, 2**13 + 70, 2), (2, 3, 3000, 2), (1, 1, 2**14 + 70, 3), (1, 5, 3000, 3)],
)
def test_more_queries_than_one_sum_may_hold(aotriton_backend, install, architecture, batch, heads, queries, launches):
    """A batch of one is split in two, and has a third launch that gathers."""
    install(aotriton_backend)
    with emulator.Device(f"{architecture}:xnack-", compute_units=1) as gpu:
        qkv = make_qkv(AOTRITON, (batch, heads, queries, 8), keys=5, kv_heads=1, dtype=torch.float32)
        check(AOTRITON, *qkv, enable_gqa=True)
    assert launched(gpu).count("key_value_gradients") == launches


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_dim", "queries"),
    [("gfx942", torch.float32, 16, 300), ("gfx942", torch.bfloat16, 264, 1100), ("gfx1100", torch.bfloat16, 64, 1100)],
    ids=str,
)
def test_few_tiles_of_keys_split_their_queries(gpu, dtype, head_dim, queries):
    check_variants(AOTRITON, *long_calls.few_tiles_of_keys(dtype, head_dim, queries))
    assert gpu.launches[-2].grid[1] > gpu.launches[-1].grid[1] == 1


def edit_manifest(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_text())
    next(image for image in manifest["image_sets"][0]["images"] if image["file"] == IMAGE).update(changes)
    (folder / "manifest.json").write_text(json.dumps(manifest))


IMAGE = "bfloat16_64_query_gradient.z"
DAMAGE = {
    "missing": (lambda folder: (folder / IMAGE).unlink(), f"{IMAGE} is missing"),
    "cut short": (
        lambda folder: (folder / IMAGE).write_bytes((folder / IMAGE).read_bytes()[:99]),
        f"{IMAGE} is damaged",
    ),
    "other code": (lambda folder: (folder / IMAGE).write_bytes(zlib.compress(b"\x7fELF")), f"{IMAGE} is damaged"),
    "other shape": (lambda folder: edit_manifest(folder, threads=64), f"{IMAGE} is damaged"),
    "no manifest": (lambda folder: (folder / "manifest.json").unlink(), "manifest.json is missing"),
    "bad manifest": (lambda folder: (folder / "manifest.json").write_text("[1]"), "manifest.json is damaged"),
}


@on_one_target
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_a_refusal_that_names_the_file(emulated_build, install, architecture, tmp_path, kind):
    damage, message = DAMAGE[kind]
    for path in (*emulated_build.glob("*.so"), emulated_build / "build_info.json"):
        (tmp_path / path.name).symlink_to(path)
    damage(shutil.copytree(emulated_build / "aotriton" / architecture, tmp_path / "aotriton" / architecture))
    install(Aotriton(tmp_path))
    qkv = make_qkv(AOTRITON, (1, 1, 8, 64))
    with pytest.raises(attnmux.NoBackendError, match=message):
        attnmux.scaled_dot_product_attention(*qkv, backend="aotriton")
    assert attnmux.explain(*qkv).backend != "aotriton"
    if kind.endswith("manifest"):
        return
    assert attnmux.explain(*make_qkv(AOTRITON, (1, 1, 8, 128))).backend == "aotriton"
