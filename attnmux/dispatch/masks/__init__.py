"""Masks that are kept by tiles or as intervals, and never as one entry for each score."""
