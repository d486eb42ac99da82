"""A vLLM platform plugin. vLLM loads it while half imported, so this only names the class."""

import cuda_platform


def name():
    return None if cuda_platform.name() else "cpu_platform.platform.InterpretedPlatform"
