"""An engine's tests need the environment that run.py gives them, and are collected only there."""

import os

import pytest

pytest.register_assert_rewrite("engine_models")

collect_ignore = [f"{name}_backend" for name in ("vllm", "sglang") if name != os.environ.get("ATTNMUX_TESTED_ENGINE")]
