"""The registered ops, which compilers and tensor subclasses see, and their derivatives."""
