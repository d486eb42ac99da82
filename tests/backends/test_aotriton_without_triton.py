"""`aotriton` needs Triton only while it is built."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import tests.without_triton

import pytest
from masks import Mask
from targets import Target, wide_fused_call
from variants import Variant, check_variants

pytest.raises(ImportError, __import__, "triton")
with_features = Variant(mask=Mask("tiles", "bias", grad=True), dropout_p=0.1)
check_variants(Target("cuda", "aotriton", wide_fused_call), Variant(is_causal=True), with_features)
"""


@pytest.mark.gpu
def test_training_in_a_process_where_importing_triton_fails():
    paths = [ROOT, ROOT / "tests/helpers", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
