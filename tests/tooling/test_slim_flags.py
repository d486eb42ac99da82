"""The slim flags, from the environment to the generated sources and the refusals, with nothing compiled."""

import dataclasses
import itertools
import json
import os
import re

import pytest
import torch

import attnmux
from aotriton import tiles
from attnmux.backends import _registry
from attnmux.backends._native.library import NativeBackend
from attnmux.problem import Feature, Problem
from tools import BuildError, native
from tools.config import environment, settings, slim
from tools.instances.kinds import FEATURE_SETS
from tools.instances.libraries import LIBRARIES
from tools.instances.sources import generated_files
from tools.triton_build import images

PLAIN = Problem(torch.device("cpu"), torch.bfloat16, 64, 64)
NEEDS = {
    "backward": PLAIN.needing(Feature.GRADIENTS),
    "alibi": PLAIN.needing(Feature.ALIBI),
    "uneven_k": PLAIN._replace(head_dim=40),
    "dropout": PLAIN.needing(Feature.DROPOUT),
    "local": PLAIN.needing(Feature.WINDOW),
    "softcap": PLAIN.needing(Feature.SOFTCAP),
    "bias": PLAIN.needing(Feature.FLOAT_MASK),
    "paged": PLAIN.on_cache(torch.bfloat16),
    "fp8": PLAIN.on_cache(torch.float8_e4m3fn),
    "fp16": PLAIN._replace(dtype=torch.float16),
    "mask": PLAIN.needing(Feature.BOOL_MASK),
    "sinks": PLAIN.needing(Feature.SINKS),
    "varlen": PLAIN.needing(Feature.PACKED),
    "mla": PLAIN._replace(head_dim=576, value_dim=512).on_cache(torch.bfloat16),
    "jvp": PLAIN.needing(Feature.JVP),
}


@pytest.fixture
def read(monkeypatch):
    """Reads the settings of a build for an H100, with these variables and no others."""
    monkeypatch.setattr(settings, "_visible", lambda platform: [])

    def with_variables(**variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"TORCH_CUDA_ARCH_LIST": "9.0", **variables})
            return settings.read_settings()

    return with_variables


def libraries(chosen):
    return {target.library.name: target.library for target in chosen.targets}


def sources(chosen, name):
    return sorted(each.removesuffix(".cu") for each in generated_files(libraries(chosen)[name]) if each.endswith(".cu"))


@pytest.fixture
def install(pretend, monkeypatch):
    """The native backends, as they would be after that build."""
    monkeypatch.setattr(type(_registry.BACKENDS["aotriton"]), "_add_image_set", lambda *_: None)

    def backends_of(chosen):
        natives = [type(each)() for each in _registry.BACKENDS.values() if isinstance(each, NativeBackend)]
        for backend in natives:
            backend._build_info, backend._load_failure = json.loads(native._info(chosen, None)), None
        pretend("sm_90", *natives)
        return {backend.name: backend for backend in natives}

    return backends_of


def test_without_flags_the_whole_table_is_built(read):
    assert [target.library for target in read().targets] == [each for each in LIBRARIES if each.platform == "cuda"]
    for library in (each for each in LIBRARIES if each.has_images):
        for architecture in library.architectures:
            assert images.kept_image_sets(architecture, library) == tiles.image_sets(architecture)


def test_the_kernels_know_every_flag():
    header = (native.ROOT / "cuda/common/built.h").read_text()
    assert tuple(re.findall(r"(\w+) = 1 << \d+", header)) == slim.KERNEL_FEATURES
    assert (*NEEDS, "8bit") == slim.FEATURES  # which no call needs


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ATTNMUX_DISABLE": " Dropout;FP16, local  backward,"}, ["backward", "dropout", "local", "fp16"]),
        ({"ATTNMUX_DISABLE": "ALL"}, list(slim.FEATURES)),
        ({"FLASH_ATTENTION_DISABLE_PAGEDKV": "TRUE", "FLASHATTENTION_DISABLE_UNEVEN_K": "on"}, ["uneven_k", "paged"]),
        ({"FLASH_ATTENTION_DISABLE_VARLEN": "Yes", "FLASH_ATTENTION_DISABLE_BACKWARD": "FALSE"}, ["varlen"]),
    ],
)
def test_features_are_read_as_people_type_them(read, variables, expected):
    assert list(read(**variables).disabled) == expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ATTNMUX_DISABLE", "fp16,backwards", "holds 'backwards'; expected names among backward, alibi"),
        ("ATTNMUX_BACKENDS", "triton", "holds 'triton'; expected names among hopper, cuda, ck, aotriton"),
        ("ATTNMUX_HEAD_DIMS", "64,1024", "holds '1024'; expected head dims up to 512"),
        ("ATTNMUX_HEAD_DIMS", "d64", "holds 'd64'; expected"),
        ("FLASH_ATTENTION_DISABLE_BWD", "1", "is unknown; expected FLASH_ATTENTION_DISABLE_ and one of BACKWARD"),
        ("FLASH_ATTENTION_DISABLE_LOCAL", "maybe", "is 'maybe'; expected 1, on"),
        ("USE_FLASH_ATTENTION", "2", "is '2'; expected 1, on"),
    ],
)
def test_an_unknown_name_fails_with_the_valid_ones(read, name, value, message):
    with pytest.raises(BuildError, match=f"{name} {message}"):
        read(**{name: value})


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ATTNMUX_BACKENDS": "Hopper math"}, ["hopper"]),
        ({"ATTNMUX_HEAD_DIMS": "512"}, ["hopper", "aotriton"]),
        ({"USE_FLASH_ATTENTION": "OFF", "USE_ROCM": "1"}, []),
        ({"ATTNMUX_BACKENDS": "ck", "PYTORCH_ROCM_ARCH": "gfx942"}, ["ck"]),
        ({"USE_ROCM": "1", "PYTORCH_ROCM_ARCH": "gfx942", "USE_CK_FLASH_ATTENTION": "1"}, ["ck", "aotriton"]),
        ({"USE_ROCM": "1", "PYTORCH_ROCM_ARCH": "gfx942", "USE_CK_FLASH_ATTENTION": "0"}, ["aotriton"]),
        ({"USE_ROCM": "1", "PYTORCH_ROCM_ARCH": "gfx942", "USE_ROCM_CK_SDPA": "no"}, ["aotriton"]),
    ],
)
def test_backends_are_chosen(read, variables, expected):
    assert list(libraries(read(**variables))) == expected


def test_flash_attns_own_switches(read):
    on = {
        f"FLASH_ATTENTION_DISABLE_{name}": "1" for name in ("HDIM64", "HDIM96", "HDIM192", "HDIM256", "SM80", "SPLIT")
    }
    chosen = read(TORCH_CUDA_ARCH_LIST="8.0 8.9 9.0", **on)
    assert [target.info()["head_dims"] for target in chosen.targets] == [[[128, 128]]] * 3
    assert [target.architectures for target in chosen.targets] == [("sm_90a",), ("sm_90",), ("sm_90",)]
    assert "FLASH_ATTENTION_DISABLE_SPLIT=1 has no effect" in chosen.notes[0]
    with pytest.raises(BuildError, match="leave no head dim"):
        read(FLASH_ATTENTION_DISABLE_HDIM128="1", **on)


@pytest.mark.parametrize(
    ("disable", "dims", "backend", "expected"),
    [
        ("all", "128", "hopper", ["forward_bfloat16_128_128"]),
        ("all", "80", "hopper", ["forward_bfloat16_96_96"]),
        ("all", "80", "cuda", ["forward_bfloat16_128_128"]),
        ("all", "192", "hopper", ["forward_bfloat16_192_128", "forward_bfloat16_192_192"]),
        (
            "backward fp16 dropout softcap paged",
            "64",
            "hopper",
            ["forward_bfloat16_64_64", "forward_bfloat16_64_64_masked"],
        ),
        (
            "backward fp16 alibi bias mask sinks varlen paged",
            "64",
            "hopper",
            ["forward_bfloat16_64_64", "forward_bfloat16_64_64_full"],
        ),
        (
            "backward fp16 fp8 dropout softcap",
            "64",
            "cuda",
            [
                "decode_bfloat16_64_64",
                "forward_bfloat16_64_64",
                "forward_bfloat16_64_64_full",
                "prefill_bfloat16_64_64",
            ],
        ),
    ],
)
def test_flags_remove_instances(read, disable, dims, backend, expected):
    assert sources(read(ATTNMUX_DISABLE=disable, ATTNMUX_HEAD_DIMS=dims), backend) == expected


@pytest.mark.parametrize(
    ("variables", "expected", "setting"),
    [
        ({}, [64, 128, 256, 576], None),
        ({"ATTNMUX_DISABLE": "mla"}, [64, 128, 256], "ATTNMUX_DISABLE=mla"),
        ({"ATTNMUX_HEAD_DIMS": "96,192"}, [128, 256], "ATTNMUX_HEAD_DIMS=96,192"),
        ({"ATTNMUX_HEAD_DIMS": "128,512"}, [128, 576], None),
        ({"ATTNMUX_HEAD_DIMS": "192,576"}, [256, 576], None),
        ({"FLASH_ATTENTION_DISABLE_HDIM64": "1"}, [128, 256, 576], None),
    ],
)
@pytest.mark.parametrize("name", ["hopper", "cuda"])
def test_the_widest_prefill_kernels_can_be_left_out(read, install, name, variables, expected, setting):
    chosen = read(**variables)
    assert sorted({each.head_dim for each in libraries(chosen)[name].instances("prefill")}) == expected
    reasons = install(chosen)[name].refusals(NEEDS["mla"])
    assert [f"({setting})" in reason for reason in reasons] == ([True] if setting else [])


@pytest.mark.parametrize("prefix", ["features", "varied"])
def test_a_glob_chooses_an_image_set_by_either_spelling(prefix):
    chosen = [each.name for each in tiles.image_sets("sm_90") if images.is_chosen(each, [f"*/{prefix}_bfloat16_128"])]
    assert chosen == ["features_bfloat16_128"]


def test_flags_remove_images(read):
    def kept(disable):
        library = libraries(read(ATTNMUX_DISABLE=disable, ATTNMUX_HEAD_DIMS="128"))["aotriton"]
        return {each.name: [tile.kernel for tile in each.tiles] for each in images.kept_image_sets("sm_90", library)}

    forward = ["forward", "merge_splits"]
    bare = kept("all")
    assert bare.keys() == {"bfloat16_128", "float32_512"} and bare["bfloat16_128"] == forward
    assert {*bare["float32_512"]} == {*forward, "stage_scores", "staged_forward"}
    assert kept("backward")["float16_128"] == [*forward, "jvp"]
    assert kept("backward varlen")["features_float16_128"] == [*forward, "classify_tiles", "list_by_queries"]
    assert "mask_gradient" not in kept("bias")["features_float16_128"]


@pytest.mark.parametrize("dims", ["64", "80", "96 256", "192", "160"])
def test_every_call_that_is_accepted_has_its_instances(read, install, dims):
    chosen = read(ATTNMUX_HEAD_DIMS=dims)
    backends = install(chosen)
    for name, head, value in itertools.product(("hopper", "cuda"), range(32, 289, 32), range(32, 289, 32)):
        reasons = backends[name].refusals(
            PLAIN._replace(head_dim=head, value_dim=value).needing(Feature.GRADIENTS, Feature.DROPOUT)
        )
        if reasons:
            assert max(head, value) > int(dims.split()[-1])
            assert f"(ATTNMUX_HEAD_DIMS={dims})" in reasons[-1]
            continue
        for direction in ("forward", "backward"):
            full = [each for each in libraries(chosen)[name].instances(direction) if each.feature_set == "full"]
            assert any(each.head_dim >= head and each.value_dim >= value for each in full)


@pytest.mark.parametrize(
    "variables", [{}, {"ATTNMUX_HEAD_DIMS": "192"}, {"ATTNMUX_DISABLE": "dropout softcap bias"}], ids=str
)
def test_what_hopper_leaves_out_has_another_instance(read, variables):
    library = libraries(read(**variables))["hopper"]
    for wanted in dataclasses.replace(library, left_out=()).every_instance():
        assert any(
            (each.kind, each.dtype) == (wanted.kind, wanted.dtype)
            and wanted.head_dim <= each.head_dim <= max(wanted.head_dim, 256)
            and wanted.value_dim <= each.value_dim
            and FEATURE_SETS.index(each.feature_set) >= FEATURE_SETS.index(wanted.feature_set)
            for each in library.every_instance()
        ), wanted.name


@pytest.mark.parametrize("dims", ["64", "80", "64 256", "512"])
def test_forward_mode_is_accepted_only_where_it_has_an_image(read, install, dims):
    chosen = read(ATTNMUX_HEAD_DIMS=dims)
    backend, kept = install(chosen)["aotriton"], images.kept_image_sets("sm_90", libraries(chosen)["aotriton"])
    for dim in (32, 64, 72, 128, 136, 512):
        fitting = [each for each in kept if each.name.startswith("bfloat16") and each.head_dim >= dim]
        has_image = any(tile.kernel == "jvp" for each in fitting[:1] for tile in each.tiles)
        assert has_image != bool(backend.refusals(NEEDS["jvp"]._replace(head_dim=dim, value_dim=dim))), dim


@pytest.mark.parametrize("flag", ["8bit", "jvp"])
def test_8_bit_kernels_are_refused_by_their_own_flag(read, install, flag):
    kernels = install(read(ATTNMUX_DISABLE=flag))["hopper"].eight_bit
    reasons = kernels.limits(PLAIN._replace(head_dim=128, value_dim=128, long=True))
    assert reasons == ["was left out of the build (ATTNMUX_DISABLE=8bit)"] * (flag == "8bit")


@pytest.mark.parametrize("flag", slim.FEATURES)
def test_a_flag_refuses_its_own_feature_and_no_other(read, install, flag):
    backends = install(read(ATTNMUX_DISABLE=flag))
    for name, (feature, problem) in itertools.product(("hopper", "cuda", "aotriton"), NEEDS.items()):
        if (problem.cache_dtype is not None) if name == "aotriton" else feature == "jvp":
            continue
        reasons = backends[name].refusals(problem)
        is_removed = feature == flag or (flag == "paged" and problem.cache_dtype is not None)
        assert [f"(ATTNMUX_DISABLE={flag})" in reason for reason in reasons] == [True] * is_removed


@pytest.mark.parametrize(
    ("flag", "keywords"),
    [
        ("local", {"window": (3, 0)}),
        ("softcap", {"softcap": 5.0}),
        ("alibi", {"alibi_slopes": torch.ones(2)}),
        ("sinks", {"sinks": torch.ones(2)}),
    ],
)
def test_paged_calls_are_refused_too(read, install, flag, keywords):
    variable = f"FLASH_ATTENTION_DISABLE_{flag.upper()}"
    install(read(**{variable: "TRUE"}))
    cache = torch.zeros(1, 16, 2, 64, dtype=torch.bfloat16)
    arguments = cache[:, :1], cache, cache, None, torch.tensor([9])
    assert attnmux.explain_paged(*arguments).backend == "cuda"
    with pytest.raises(attnmux.NoBackendError, match=rf"cuda: was built without \w+ \({variable}=TRUE\)"):
        attnmux.paged_attention(*arguments, **keywords, backend="cuda")


def test_a_build_of_no_kernels_leaves_only_its_cause(read, tmp_path):
    (tmp_path / "libattnmux_cuda.so").touch()
    native.build(read(USE_FLASH_ATTENTION="0"), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["build_info.json"]
    reasons = type(_registry.BACKENDS["cuda"])(tmp_path).unavailable(PLAIN.device)
    assert reasons[-1] == "was left out of the build by USE_FLASH_ATTENTION=0"


@pytest.mark.parametrize(
    ("free_gib", "limit", "jobs"), [(99, "max", 8), (3, "max", 3), (99, 2 << 30, 2), (0, "max", 1)]
)
def test_jobs_are_bounded_by_memory_unless_given(read, monkeypatch, tmp_path, free_gib, limit, jobs):
    (tmp_path / "meminfo").write_text(f"MemTotal: 999999999 kB\nMemAvailable:   {free_gib << 20} kB\n")
    (tmp_path / "limit").write_text(f"{limit}\n")
    monkeypatch.setattr(environment, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(environment, "_MEMORY_LIMITS", (tmp_path / "limit", tmp_path / "absent"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert (read().jobs, read(MAX_JOBS="16").jobs) == (jobs, 16)
