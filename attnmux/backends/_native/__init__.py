"""The backends whose kernels are in our own libraries: `hopper`, `cuda`, `ck` and `aotriton`."""
