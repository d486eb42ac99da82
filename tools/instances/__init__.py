"""The instance table: which native libraries exist, and which kernel instances each holds."""
