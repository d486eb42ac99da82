"""The instances of the portable decode kernel: one for each kind of cache and head-dim bucket, smallest first."""

_STORED = {"bfloat16": "BFloat16", "float16": "Float16", "float8": "Float8"}


def listing(instances: list[tuple[str, int]]) -> str:
    return f"#define ATTNMUX_DECODE_INSTANCES(X) {' '.join(f'X({_STORED[dtype]}, {dim})' for dtype, dim in instances)}"


def files(instances: list[tuple[str, int]]) -> dict[str, str]:
    return {
        f"decode_{dtype}_{dim}_{dim}.cu": (
            '#include "portable/decode.cuh"\n'
            "namespace attnmux::portable {\n"
            f"template void launch_decode<{_STORED[dtype]}, {dim}>(const DecodeParams&, const Launch&);\n"
            "}\n"
        )
        for dtype, dim in instances
    }
