import os
import runpy
from pathlib import Path

import pytest


def test_greedy_fp32_output_equals_that_of_transformers(capsys):
    pytest.importorskip("transformers")
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "continuous_batching.py"))["main"]
    try:
        # So few pages that requests wait and reuse them, and so short a step that prompts are cut.
        status = main(["--compare", "--device", "cpu", "--new-tokens", "6", "--pages", "8", "--step-tokens", "32"])
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the model could not be loaded: {error}")
    printed = capsys.readouterr().out
    assert status == 0 and "4 of 4 outputs equal" in printed and "The capital of France is" in printed
