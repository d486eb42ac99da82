"""The layers of flash-attn that attnmux has."""
