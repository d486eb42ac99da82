"""The Triton kernels. Only the compiler's processes import them; see docs/internals/aotriton.md."""
