"""A vLLM platform plugin. vLLM loads it while half imported, so this only names the class."""


def name():
    return "cpu_platform.platform.InterpretedPlatform"
