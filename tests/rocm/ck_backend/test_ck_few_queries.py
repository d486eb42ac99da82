"""Dense calls with few queries in the `ck` library, under emulation: the tests that real GPUs get, collected again."""

from tests.accuracy.serving.test_masked_decoding import *  # noqa: F403
from tests.accuracy.serving.test_split_keys import *  # noqa: F403
from tests.rocm.ck_backend.test_ck_serving import server  # noqa: F401

# The whole takes three minutes on each target, so only the cases that match one of these are not `exhaustive`.
EVERY_RUN = (
    r"each_kind_of_mask\[(gfx942-(bool-False-bf16|bias-False-fp16)|gfx1201-(bool-False-fp16|bias.min-True-bf16))",
    r"each_pattern\[(gfx942|gfx950|gfx1201)-left padding",
    r"masks_that_broadcast\[gfx942-(hk-2|q-5)|masks_in_any_layout\[gfx1201-transposed",
    r"masks_at_other_head_dims\[gfx942-(100-100-1|192-128-5)|several_warps_and_tiles\[(gfx942|gfx1201)-16-9",
    r"beside_other_score_changes\[gfx942-all-7|more_steps_than_a_warp_has_lanes\[gfx1201-1",
    r"no_row_sees_never_matter\[(gfx942-random-bool-1|gfx1201-left padding--inf-5)|hides_whole\[gfx942-False-1",
    r"tensors_in_any_layout\[gfx942-True-offset_1|more_queries_on_many_keys\[(gfx942-17-1|gfx1201-40-4)",
    r"wide_heads_with_few_queries\[gfx942-512|packed_sequences_with_few_queries\[(gfx942-decode-plain|gfx1201-.*-all)",
    r"wide_heads_with_a_mask\[gfx942-512-1-.*-bool|more_queries_with_a_mask\[gfx1201-specks",
    r"bad_offsets_with_few_queries\[gfx942-(decode-overlaps|split-falls)-cu_seqlens_k",
)
