"""The stand-in HIP runtime, through which a library's own host code reaches the emulator."""
