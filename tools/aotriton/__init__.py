"""The `aotriton` backend's kernels, and the compiler that turns them into images at build time."""
