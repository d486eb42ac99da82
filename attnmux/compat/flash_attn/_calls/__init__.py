"""What the three generations of the interface share. The LSE is attnmux's: -inf for a row with no key."""
