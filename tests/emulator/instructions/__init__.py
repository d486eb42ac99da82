"""Decoding instructions, and what each one does."""
