"""What the emulator raises."""


class Fault(Exception):
    """The kernel did something that is wrong on hardware, or that the emulator cannot vouch for."""


class Unsupported(Fault):
    """An instruction, operand or modifier that the emulator does not know."""


class OutOfBounds(Fault):
    """An access outside the launch's buffers, its LDS or its scratch."""


class Uninitialised(Fault):
    """A read of LDS that the workgroup has not written."""


class Race(Fault):
    """Two waves touched the same LDS byte between two barriers, and one of them wrote it."""
