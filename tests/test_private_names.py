"""The check fails loudly if a later torch renames a private name that it reads."""

import pytest
import torch

from compile_cookbook.core.errors import ObserverError
from compile_cookbook.core.releases import NEWEST_TESTED_TORCH, is_tested
from compile_cookbook.instrument.compiler import dynamo


def test_a_cache_counter_that_torch_lacks_is_an_error(monkeypatch):
    dynamo.cache_hits()
    dynamo._require_cache_counters.cache_clear()
    monkeypatch.setitem(
        dynamo._CACHE_COUNTERS, "torch._inductor.codecache", ("inductor", "gone_hit")
    )
    with pytest.raises(ObserverError, match="gone_hit"):
        dynamo.cache_hits()


def test_only_a_newer_torch_is_untested():
    major, minor = NEWEST_TESTED_TORCH
    assert is_tested(torch.__version__) and is_tested(f"{major}.{minor}.0.dev1+cpu")
    assert not is_tested(f"{major}.{minor + 1}.0") and not is_tested(f"{major + 1}.0.0")
