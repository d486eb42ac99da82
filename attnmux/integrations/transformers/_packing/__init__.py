"""Packed documents: how a model says that it has them, and how that reaches its layers."""
