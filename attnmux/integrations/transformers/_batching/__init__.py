"""Continuous batching, as in `generate_batch`: attention over transformers' paged cache."""
