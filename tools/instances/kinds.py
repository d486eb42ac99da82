"""The kinds of kernel, and their instances. A new kind is a row of KINDS, and an entry in a library's `dims`."""

from dataclasses import dataclass

FEATURE_SETS = ("plain", "masked", "full")  # each serves all that the ones before it do; see cuda/common/features.h


@dataclass(frozen=True)
class Kind:
    """A template `launch_NAME(params, launch)`. The host code finds its instances in ATTNMUX_NAME_INSTANCES."""

    name: str
    header: str  # that defines the template, under a library's folder
    params: str  # the type of its first argument
    slim_flag: str | None = None  # that leaves it out
    # Its template arguments are a dtype and a head dim, and then these two if it has them.
    has_value_dim: bool = True
    has_feature_set: bool = True
    has_every_feature: bool = False  # without a feature set; the audit lets such kernels spill a little
    reads_fp8: bool = False  # its dtype is the cache's, which may be float8 too


KINDS = {
    kind.name: kind
    for kind in (
        Kind("forward", "forward/kernel.cuh", "ForwardParams"),
        Kind("backward", "backward/kernel.cuh", "BackwardParams", slim_flag="backward"),
        Kind(
            "decode",
            "decode/kernel.cuh",
            "PagedParams",
            slim_flag="paged",
            has_value_dim=False,
            has_feature_set=False,
            reads_fp8=True,
        ),
        Kind(
            "prefill",
            "prefill/kernel.cuh",
            "portable::PagedParams",
            slim_flag="paged",
            has_feature_set=False,
            has_every_feature=True,
        ),
    )
}
ELEMENTS = {"bfloat16": "BFloat16", "float16": "Float16", "float8": "Float8"}  # dtype -> its C++ tag


@dataclass(frozen=True)
class Instance:
    """One explicit instantiation of a kind's template."""

    kind: Kind
    dtype: str
    head_dim: int
    value_dim: int
    feature_set: str = "plain"

    @property
    def name(self) -> str:
        suffix = "" if self.feature_set == "plain" else f"_{self.feature_set}"
        return f"{self.kind.name}_{self.dtype}_{self.head_dim}_{self.value_dim}{suffix}"

    @property
    def filename(self) -> str:
        return f"{self.name}.cu"

    def template_arguments(self, feature_set_scope: str = "") -> str:
        arguments = [ELEMENTS[self.dtype], str(self.head_dim)]
        if self.kind.has_value_dim:
            arguments.append(str(self.value_dim))
        if self.kind.has_feature_set:
            arguments.append(feature_set_scope + self.feature_set.title())
        return ", ".join(arguments)
