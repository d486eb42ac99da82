"""What the audit reads from compiled kernels, in the same terms for both vendors."""
