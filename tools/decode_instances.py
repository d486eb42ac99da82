"""The instances of the portable decode kernel: one for each kind of cache and head-dim bucket, smallest first."""

_STORED = {"bfloat16": "BFloat16", "float16": "Float16", "float8": "Float8"}
_INSTANCES = [(dtype, head_dim) for head_dim in (64, 128, 256) for dtype in _STORED]

LIST = f"#define ATTNMUX_DECODE_INSTANCES(X) {' '.join(f'X({_STORED[dtype]}, {dim})' for dtype, dim in _INSTANCES)}"


def files() -> dict[str, str]:
    return {
        f"decode_{dtype}_{dim}_{dim}.cu": (
            '#include "portable/decode.cuh"\n'
            "namespace attnmux::portable {\n"
            f"template void launch_decode<{_STORED[dtype]}, {dim}>(const DecodeParams&, const Launch&);\n"
            "}\n"
        )
        for dtype, dim in _INSTANCES
    }
