"""What keeps a call on its kernels under torch.func and forward-mode AD."""
