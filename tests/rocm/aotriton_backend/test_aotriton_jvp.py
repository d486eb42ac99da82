"""The forward-mode derivative of `aotriton`, from the public call to AMD machine code, under emulation."""

import pytest
import test_aotriton
import torch
from checks import assert_meets_rule
from inputs import PEAKED, make_grad_out, make_qkv, make_tangents
from test_aotriton import AOTRITON, every_image_set, launched, on_each_wave_size, on_one_target

import attnmux
from tests.accuracy.dense import test_tangents as cases

gpu, install = test_aotriton.gpu, test_aotriton.install
WITH_JVP = [each for each in every_image_set() if any(tile.kernel == "jvp" for tile in each.values[1].tiles)]


@pytest.mark.parametrize(("architecture", "image_set"), WITH_JVP)
def test_every_image(gpu, image_set):
    queries, keys = (135, 203) if image_set.tiles[-1].inner_loop else (70, 45)
    sizes = {"keys": keys, "kv_heads": 1, "dtype": getattr(torch, image_set.dtype), "score_std": PEAKED}
    qkv = make_qkv(AOTRITON, (1, 2, queries, min(image_set.head_dim, 128)), **sizes)
    cases.check(AOTRITON, qkv, is_causal=True, causal_align="bottom_right", enable_gqa=True)
    assert launched(gpu) == ["jvp"]


HARD_CASES = [
    (cases.test_a_window_with_an_edge_on_each_side_and_rows_with_no_key,),
    *((cases.test_missing_tangents, given) for given in "qkv"),
    *((cases.test_views_among_nan_with_unequal_head_dims, layout) for layout in ("aligned_rows", "odd_rows")),
    *((cases.test_any_finite_scale, scale) for scale in (-0.3, 0.0)),
    *((cases.test_a_tangent_that_all_keys_share_cancels, dtype) for dtype in (torch.bfloat16, torch.float16)),
    (cases.test_huge_scores_pick_one_value_and_its_tangent,),
    *((cases.test_tangents_of_scores_beyond_the_range_of_fp16, size) for size in (2.0**9, 2.0**-11)),
    *((cases.test_the_average_of_the_largest_values_is_that_value, dtype) for dtype in (torch.bfloat16, torch.float32)),
    (cases.test_the_largest_later_tokens_change_no_earlier_row,),
    (cases.test_nan_in_the_tangent_of_a_query_spoils_that_rows_tangent_alone,),
]


@on_one_target
@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: "-".join([case[0].__name__[5:], *map(str, case[1:])]))
def test_hard_inputs(gpu, case):
    case[0](AOTRITON, *case[1:])
    assert set(launched(gpu)) == {"jvp"}


@on_each_wave_size
def test_a_missing_tangent_is_not_read(gpu):
    cases.test_missing_tangents(AOTRITON, "v")


@on_one_target
def test_more_keys_than_one_sum_may_hold(gpu):
    cases.test_more_keys_than_one_sum_may_hold(AOTRITON)
    assert launched(gpu) == ["jvp", "jvp"]


@on_one_target
def test_a_mean_flow_step_under_activate(gpu):
    qkv = [each.requires_grad_() for each in make_qkv(AOTRITON, (1, 2, 70, 64))]
    tangents, grad_out = make_tangents(*[each.detach() for each in qkv]), make_grad_out(qkv[0], qkv[2])
    with attnmux.activate():
        out, tangent = torch.func.jvp(torch.nn.functional.scaled_dot_product_attention, tuple(qkv), tuple(tangents))
    grads = torch.autograd.grad(out - tangent.detach(), qkv, grad_out)
    assert launched(gpu) == ["jvp", "query_gradient", "key_value_gradients"]
    names = "query", "key", "value"
    results = {"out": out, "tangent_out": tangent} | {f"grad_{n}": grad for n, grad in zip(names, grads, strict=True)}
    given = {f"tangent_{name}": each for name, each in zip(names, tangents, strict=True)}
    assert_meets_rule(results, **dict(zip(names, qkv, strict=True)), **given, grad_out=grad_out)


@on_one_target
def test_per_sample_gradients_take_one_launch_of_each_kernel(gpu):
    query, key, value = make_qkv(AOTRITON, (3, 2, 40, 64))
    grad_out = make_grad_out(query, value)

    def gradients(query, key, value, grad_out):
        return torch.func.vjp(attnmux.scaled_dot_product_attention, query, key, value)[1](grad_out)

    grads = torch.vmap(gradients)(query, key, value, grad_out)
    assert launched(gpu) == ["forward", "query_gradient", "key_value_gradients"]
    results = dict(zip(("grad_query", "grad_key", "grad_value"), grads, strict=True))
    assert_meets_rule(results, query=query, key=key, value=value, grad_out=grad_out)


@on_one_target
@pytest.mark.filterwarnings("error:.*self-test")
def test_the_kernel_passes_its_self_test_once(gpu, own_self_tests):
    for is_causal in (False, True):
        cases.check(AOTRITON, make_qkv(AOTRITON, (1, 1, 9, 64)), is_causal=is_causal)
    assert launched(gpu) == 3 * ["jvp"]
