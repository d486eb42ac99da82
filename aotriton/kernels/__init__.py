"""The Triton kernels. Only the compiler's processes import them; docs/aotriton.md explains the design."""
