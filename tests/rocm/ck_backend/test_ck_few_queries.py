"""Dense calls with few queries in the `ck` library, under emulation: the tests that real GPUs get, collected again."""

from tests.accuracy.serving.test_masked_decoding import *  # noqa: F403
from tests.rocm.ck_backend.test_ck_serving import server  # noqa: F401
