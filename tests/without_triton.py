"""Makes importing Triton fail. As a plugin: `python -m pytest -p tests.without_triton -m gpu -k aotriton`."""

import sys

assert sys.modules.get("triton") is None, "Triton has been imported already"
sys.modules["triton"] = None
