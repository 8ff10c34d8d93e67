"""The samples in three folders of cases/, checked as a user would: with no --steps."""

import csv
import re
import shlex
from contextlib import chdir
from pathlib import Path

import pytest

from user_scripts import check

pytestmark = pytest.mark.slow

CASES = Path(__file__).with_name("cases")


def samples(folder):
    lines = (CASES / folder / "expected.tsv").read_text().splitlines()[1:]
    for arguments, verdict, status, pattern, *_ in csv.reader(lines, delimiter="\t"):
        *options, name = shlex.split(arguments)
        given = {"--world-size": "world_size", "--device": "device"}
        options = {
            given[key]: value for key, value in zip(options[::2], options[1::2], strict=True)
        }
        yield pytest.param(CASES / folder / name, options, verdict, int(status), pattern, id=name)


COVERAGE = [*samples("coverage"), *samples("training")]
# For these, the fix must be one that the check has seen work.
SEEN_TO_WORK = {
    "policy_update.py": "Python float passed to compiled code as a tensor",
    "critic_training.py": "left uncompiled",
    "autoencoder_two_losses.py": "donated_buffer = False",
}


def run(path, args, options, folder):
    with chdir(folder):
        find_cause = path.name in SEEN_TO_WORK
        return check(path, args, steps=None, find_cause=find_cause, **options)


@pytest.mark.parametrize(
    ("path", "options", "verdict", "status", "pattern"), [*COVERAGE, *samples("programs")]
)
def test_a_sample_gets_its_verdict(path, options, verdict, status, pattern, tmp_path):
    result = run(path, [], options, tmp_path)
    print(repr(result))
    assert result.verdict in verdict.split("|")
    assert int(result.verdict != "pass" or bool(result.warnings)) == status
    said = [result.reason, result.fix or "", *(f"{w.message} {w.fix}" for w in result.warnings)]
    assert re.search(pattern, " ".join(said))
    others = [one for one in result.warnings if one.kind != "checkpoint_does_not_load"]
    assert path.parent.name != "training" or len(others) == 1
    if change := SEEN_TO_WORK.get(path.name):
        assert change in result.cause.change
        assert not re.search("Delete the cache|bubble|1F1B|backend=", result.fix)


@pytest.mark.parametrize(
    ("path", "options"), [pytest.param(*s.values[:2], id=s.id) for s in COVERAGE]
)
def test_a_fixed_sample_passes_without_a_warning(path, options, tmp_path):
    result = run(path, ["--fixed"], options, tmp_path)
    print(repr(result))
    assert (result.verdict, result.warnings) == ("pass", [])
