"""Towers that pack for a flash implementation do so for attnmux, with the results of their eager loop."""

import importlib

import pytest
import torch
from model_checks import served
from tiny_models import CONFIGS, LAYERS, use
from transformers_checks import Squares, check, watch_calls

transformers = pytest.importorskip("transformers")
pytest.importorskip("attnmux.integrations.transformers")
calls = pytest.fixture(watch_calls)
GRIDS = torch.tensor([[1, 6, 8], [2, 2, 4], [1, 2, 2]])  # the second is a video of two frames
PATCHES = 68
SHARED = {"depth": LAYERS, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.1}
LATER = {"hidden_size": 128, "intermediate_size": 64, "out_hidden_size": 128}
TOWERS = {
    "qwen2_vl": ("Qwen2VisionTransformerPretrainedModel", {"embed_dim": 128, "hidden_size": 128}),
    "qwen2_5_vl": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        LATER | {"window_size": 8, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("Qwen3VLVisionModel", LATER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}),
}


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def tower(name, implementation="attnmux"):
    torch.manual_seed(0)
    kind = getattr(modeling(name), TOWERS[name][0])
    return kind._from_config(kind.config_class(**SHARED, **TOWERS[name][1]), attn_implementation=implementation).eval()


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().float()


def encode(model, **keywords):
    return model(randn(PATCHES, 12).to(model.device, model.dtype), GRIDS.to(model.device), **keywords).pooler_output


@pytest.mark.parametrize("name", TOWERS)
def test_each_layer_makes_one_packed_call(name, device, calls):
    check(tower(name), encode, device)
    assert [call["function"] for call in calls] == ["varlen_attention"] * LAYERS
    assert calls[-1]["cu_seqlens_q"].tolist() == [0, 48, 56, 64, 68]


def test_other_names_keep_their_loop(monkeypatch):
    model, lengths = use(tower("qwen2_vl"), "sdpa"), []
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda query, *args, **options: lengths.append(query.shape[2]) or sdpa(query, *args, **options),
    )
    encode(model)
    assert lengths == [48, 8, 8, 4] * LAYERS


def test_a_forward_that_was_bound_before_the_switch_keeps_images_apart():
    """accelerate's hooks hold such a one."""
    model = tower("qwen2_vl", "eager")
    expected = encode(model)
    model.set_attn_implementation("attnmux")
    for block in model.blocks:
        block.attn.forward = type(block.attn).forward.__wrapped__.__get__(block.attn)
    with served(LAYERS):
        torch.testing.assert_close(encode(model), expected, rtol=0, atol=1e-4)


def test_a_block_compiles_whole():
    model = tower("qwen2_vl")
    expected = encode(use(model, "eager"))
    torch.compiler.reset()
    for block in use(model, "attnmux").blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    with served(LAYERS):
        torch.testing.assert_close(encode(model), expected, rtol=0, atol=1e-4)


def test_packed_text_and_packed_images_keep_their_own_offsets():
    text = CONFIGS["qwen2_vl_text"]
    config = transformers.Qwen2VLConfig(
        vision_config=SHARED | TOWERS["qwen2_vl"][1], text_config=text, image_token_id=2
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    ids, grids = torch.tensor([[2, 2, 7, 9, 5, 2, 8]]), torch.tensor([[1, 2, 4], [1, 2, 2]])
    pixels, positions = randn(12, 12), torch.tensor([0, 1, 2, 3, 0, 1, 2]).expand(3, 1, -1)
    parts = zip(ids.split(4, 1), positions.split(4, 2), pixels.split(8), grids.split(1), strict=True)
    expected = [model(i, position_ids=p, pixel_values=x, image_grid_thw=g)[0] for i, p, x, g in parts]
    model.set_attn_implementation("attnmux")
    offsets = torch.tensor([0, 4, 7], dtype=torch.int32)
    told = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 4, "max_length_k": 4}
    with served(2 * LAYERS):
        ours = model(ids, position_ids=positions, pixel_values=pixels, image_grid_thw=grids, **told)[0]
    torch.testing.assert_close(ours, torch.cat(expected, 1), rtol=0, atol=1e-4)


def test_every_row_of_a_batch_is_cut_at_the_offsets():
    config = transformers.HunYuanVLVisionConfig(**CONFIGS["bert"], attn_implementation="attnmux")
    modeling("hunyuan_vl").HunYuanVLPreTrainedModel(config)
    layer, offsets = modeling("hunyuan_vl").HunYuanVLVisionAttention(config), torch.tensor([0, 3, 10])
    with served(1):
        ours = layer(randn(2, 10, 128), offsets, attention_mask=None)[0]
    expected = use(layer, "eager")(randn(2, 10, 128), offsets, attention_mask=None)[0]
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def test_pixtral(device):
    torch.manual_seed(0)
    config = transformers.PixtralVisionConfig(**CONFIGS["vit"], attn_implementation="attnmux")
    model = transformers.PixtralVisionModel(config).eval()

    def run(model):
        return model(randn(2, 3, 48, 48).to(model.device, model.dtype), [(48, 40), (8, 24)])[0]

    check(model, run, device)
    with Squares(33) as squares:
        run(use(model, "attnmux"))
    # Before it passed offsets, it left them for a flash implementation to guess from position ids.
    assert squares.ops == [] or transformers.__version__ < "5.27"


def test_a_file_that_asks_for_another_reason_is_left_alone():
    """SAM 2 asks in order to leave the interface for "sdpa"."""
    module = modeling("sam2")
    module.Sam2PreTrainedModel(transformers.Sam2MaskDecoderConfig(attn_implementation="attnmux"))
    assert module.is_flash_attention_requested is transformers.utils.generic.is_flash_attention_requested
