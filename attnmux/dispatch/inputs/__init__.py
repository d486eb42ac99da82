"""Checking a call's arguments, and bringing its tensors to the form that kernels take."""
