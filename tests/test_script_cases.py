"""The sample scripts in cases/, and the reproductions on the troubleshooting page."""

import csv
import json
from functools import partial
from pathlib import Path

import pytest

import reproductions
from compile_cookbook.check.faults import STALE_CACHE, UNKNOWN
from compile_cookbook.core.formats.results import Note
from user_scripts import check

pytestmark = pytest.mark.slow

CASES = Path(__file__).with_name("cases")
ROWS = list(csv.reader((CASES / "expected.tsv").read_text().splitlines(), delimiter="\t"))[1:]
# The troubleshooting entry, and whether the fault is there without compile too.
FAULTS = {
    "memory_budget_dropout.py": ("activation_memory_budget", False),
    "sync_flag_accumulation.py": ("gradient-accumulation", True),
    "stochastic_depth.py": ("attribute-meta", False),
    "sharded_two_heads.py": ("guessed-its-metadata", False),
    "static_graph_accumulation.py": ("expect_autograd_hooks", True),
    "validated_classifier.py": ("only-validation", None),
    "logged_classifier.py": ("hangs", True),
    "zero_inner_module.py": ("not-synchronised", True),
    "compiled_metric.py": ("only-validation", None),
    "forward_only.py": ("only-with-compile", False),
    "bf16_fp32_anchors.py": ("float32-region", False),
}


@pytest.mark.parametrize(("name", "verdict"), [row[:2] for row in ROWS])
def test_a_sample_gets_its_verdict(name, verdict):
    timeout = 12 if verdict == "timeout" else 300
    steps = None if verdict == "pass" else 3  # A correct script is followed as far as a user's is.
    result = check(CASES / name, steps=steps, timeout=timeout, find_cause=name == "forward_only.py")
    assert result.verdict == verdict, repr(result)
    if verdict == "pass":
        assert min(result.compiled_graphs) > 0 and result.fix is None and not result.warnings
        assert Note.WIDER_TOLERANCE not in result.note_kinds
        return
    entry, too = FAULTS[name]
    assert entry in (result.troubleshooting or ""), repr(result)
    assert result.without_compile_too is too
    if verdict == "timeout":
        assert [name in failure.story for failure in result.failures] == [True, True]


def test_the_stored_reproductions_are_of_these_scripts():
    stored = json.loads(reproductions.RESULTS.read_text())
    scripts = [*reproductions.names(), *reproductions.measurements()]
    digests = {name: reproductions.digest(name) for name in scripts}
    assert {n: one["source"] for n, one in stored.items()} == digests, "Refresh troubleshooting."


@pytest.mark.parametrize("name", reproductions.names())
def test_a_reproduction_and_its_fix_still_do_what_the_page_shows(name):
    stored = json.loads(reproductions.RESULTS.read_text())[name]
    # Two entries of the page are named only by the search for a cause.
    entry = stored["broken"]["troubleshooting"]
    checked = partial(check, find_cause=entry.endswith((UNKNOWN.entry, STALE_CACHE.entry)))
    broken, fixed = map(reproductions.outcome, reproductions.run(name, checked))
    assert (broken["verdict"], fixed["verdict"]) == (stored["broken"]["verdict"], "pass"), fixed
    assert broken["verdict"] != "pass"
    assert broken["troubleshooting"] == stored["broken"]["troubleshooting"] is not None
