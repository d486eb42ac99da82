"""The kinds of call. Those of each kind run different code, so each has a self-test of its own."""

from attnmux.problem import FP8_DTYPES, UNMASKED, Feature, Problem

PLAIN_CALLS, WITH_FEATURES, PACKED_CALLS = DENSE_KINDS = "plain", "with a mask and score changes", "on packed sequences"
_PAGED = "through a block table"
_FP8_KINDS = {dtype: f"{_PAGED} on a {str(dtype).removeprefix('torch.')} cache" for dtype in FP8_DTYPES}
KINDS = *DENSE_KINDS, _PAGED, *_FP8_KINDS.values()
BIASED_CALLS = "masks and windows"  # the `own_test` of kernels that take all of those as a bias


def kind_of(problem: Problem) -> str:
    if problem.cache_dtype is not None:
        return PLAIN_CALLS if Feature.CACHE_WRITES in problem.features else _FP8_KINDS.get(problem.cache_dtype, _PAGED)
    if Feature.PACKED in problem.features:
        return PACKED_CALLS
    return PLAIN_CALLS if problem.features <= UNMASKED else WITH_FEATURES
