"""The prefill kernels in the `ck` library, under emulation: the tests that real GPUs get, collected again."""

from tests.accuracy.serving.test_invariance import *  # noqa: F403
from tests.accuracy.serving.test_latent import *  # noqa: F403
from tests.accuracy.serving.test_prefill import *  # noqa: F403
from tests.accuracy.serving.test_trees import *  # noqa: F403
from tests.rocm.ck_backend.test_ck_serving import server  # noqa: F401

# The whole takes five minutes on each target, so only the cases that match one of these are not `exhaustive`.
EVERY_RUN = (
    r"pages_of_any_size\[\w+-3\]",
    r"prefill_head_dims\[(gfx942-(80|256-256-dtype5)|gfx1201-(13|192))",
    r"groups_that_do_not_divide_a_tile\[\w+-7\]",
    r"prefill_with_any_strides\[(gfx942-misaligned-bf16|gfx1201-reversed-fp8)",
    r"prefill_on_scaled_fp8_caches\[(gfx942-dtype0-128-cache_dtype2|gfx1201-dtype1-48-cache_dtype0)",
    r"prefill_widens_fp8|rows_with_no_key|nothing_to_do|window_reads_only|left_padding_is_never_read\[gfx942",
    r"prefill_with_every_score_change\[(gfx942-None|gfx1201-3)",
    r"keys_that_are_split_and_merged|windows_that_start_past",
    r"unused_slots_and_entries_never_matter_to_prefill\[\w+-4-bf16",
    r"mla_decoding\[(gfx942-16-3-fp8-latent|gfx1201-16-1-bf16-separate)",
    r"packed_trees_of_different_sizes\[\w+-\{\}|fewer_or_more_columns",
    r"same_bits_alone_and_in_a_batch\[\w+-3-plain",
    r"same_bits_in_any_chunk_and_as_a_decode_step\[(gfx942-window|gfx1201-plain)",
)
