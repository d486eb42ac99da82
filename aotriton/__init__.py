"""The `aotriton` backend: its Triton kernels, their tile table and their launcher. tools/triton_build compiles it."""
