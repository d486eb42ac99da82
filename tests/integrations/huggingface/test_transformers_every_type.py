"""A tiny random model of every type that transformers has gives the results of its eager attention.

A run takes one share of the types, which turns with the commit. `-m exhaustive` takes them all.
"""

import datetime
import functools
import subprocess
from collections import Counter
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")
pytest.importorskip("attnmux.integrations.transformers")
import any_model  # noqa: E402
import any_model_runs  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
SHARES = 24


def turn():
    try:
        return int(subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent), 16)
    except (OSError, subprocess.CalledProcessError):
        return datetime.date.today().toordinal()


TYPES = any_model.model_types()
SHARE = TYPES[turn() % SHARES :: SHARES]
compare = functools.cache(any_model_runs.compare)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Some models look for kernels or backbones on the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def check_type(model_type):
    result = compare(model_type)
    if isinstance(result, str):
        pytest.skip(f"no tiny model runs under 'eager': {result[:100]}")
    assert result.wrong == []


def count(model_types):
    counts = Counter(types=len(model_types))
    for result in map(compare, model_types):
        if isinstance(result, str):
            counts["not built"] += 1
        else:
            counts.update({"compared", *result.compared})
            counts.update({"served": result.calls > 0, "refuses some input": bool(result.refusals)})
    print(f"transformers {transformers.__version__}: {dict(sorted(counts.items()))}")
    return counts


@pytest.mark.parametrize("model_type", SHARE)
def test_a_share_of_the_types(model_type):
    check_type(model_type)


def test_most_of_the_share_was_compared():
    counts = count(SHARE)
    assert counts["not built"] <= 0.5 * len(SHARE)
    assert counts["served"] >= 0.3 * len(SHARE)
    assert counts["refuses some input"] <= 0.2 * len(SHARE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", TYPES)
def test_every_type(model_type):
    check_type(model_type)


@pytest.mark.exhaustive
def test_most_types_were_compared():
    counts = count(TYPES)
    assert counts["not built"] <= 0.25 * len(TYPES)
    assert counts["served"] >= 0.55 * len(TYPES)
    assert counts["refuses some input"] <= 0.05 * len(TYPES)
    for kind in ("left-padded", "cached", "static cache", "packed by position_ids", "packed by cu_seq_lens"):
        assert counts[kind] >= 0.25 * len(TYPES), kind
