"""Each kind of fault is reported with its cause, and its correct lookalike gets a silent pass."""

import pytest

from compile_cookbook import Result
from user_scripts import check
from verdict_cases import CORRECT, FAULTS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_and_named(name, tmp_path):
    result = FAULTS[name].run(check, tmp_path)
    assert FAULTS[name].is_reported(result) and FAULTS[name].is_named(result), repr(result)
    assert not result.cause or result.cause.runs <= 6
    assert repr(Result.load(result.save(tmp_path / "results"))) == repr(result)


@pytest.mark.parametrize("name", CORRECT)
def test_a_lookalike_stays_silent(name, tmp_path):
    result = CORRECT[name].run(check, tmp_path)
    assert (result.verdict, result.warnings, result.fix) == ("pass", [], None), repr(result)
