"""What instructions act on: registers, LDS and global memory."""
