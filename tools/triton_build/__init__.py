"""Compiles the Triton kernels in aotriton/ to images."""
