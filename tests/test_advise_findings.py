"""What advise concludes from step times."""

import pytest

from compile_cookbook.core.formats.advice import Breakdown, Candidate, Confirmation, Row, choose
from compile_cookbook.report.advice import Advice


def timed(*seconds, name="order", first_step=11.0):
    eager = [1.0] * len(seconds)
    return Row(name, "pass", first_step=first_step, seconds=[*seconds], eager_seconds=eager)


@pytest.mark.parametrize(
    ("row", "gain", "steps"),
    [
        (timed(*[0.75] * 10), "faster", 41),
        (timed(*[1.25] * 10), "slower", None),
        (timed(*[0.9, 1.1] * 5), "within the noise", None),
        (timed(*[0.9] * 8, 1.1, 1.1), "within the noise", None),
        (timed(*[0.5] * 5), "not timed", None),
    ],
)
def test_when_compiling_pays(row, gain, steps):
    assert (row.gain, row.pays_after(Row("eager", first_step=1.0), row.first_step)) == (gain, steps)


def test_the_recipe_stands_unless_another_order_is_clearly_faster():
    recipe, level = timed(*[0.8, 0.9] * 5), timed(*[0.75, 0.85] * 5)
    faster, wrong = timed(*[0.7] * 10), timed(*[0.1] * 10)
    wrong.verdict = "mismatch"
    assert choose([recipe, level, wrong]) is recipe
    assert choose([recipe, faster]) is faster


def advice_with(searched, *launches, data=0.0, out_of_time=False):
    eager, row = timed(*[1.0] * 10, name="eager", first_step=1.0), timed(*[searched] * 10)
    eager.verdict, eager.breakdown = None, Breakdown(eager=1 - data, data=data)
    row.candidate, row.kept, row.patch = Candidate.MODEL, True, "--- <b>\n"
    setup = "train.py", "DDP", "", 2, "inductor", "cpu", False, "CPUs", {"torch": "2"}
    advice = Advice(*setup, eager, [row], "order", out_of_time=out_of_time).with_results([])
    if launches:
        rounds = [[seconds] * 10 for seconds in launches]
        advice.confirmation = Confirmation(rounds, [[1.0] * 10] * len(launches))
    advice.finding = advice.decide()
    return advice


@pytest.mark.parametrize(
    ("advice", "headline"),
    [
        (advice_with(0.5, 0.8, 0.8, 0.8), "1.25 times as fast on these CPUs if you compile"),
        (advice_with(0.5, 0.8, 0.8, 1.01), "within the noise"),
        (advice_with(0.5, 0.99, 0.99, 0.99), "within the noise"),
        (advice_with(0.5, 0.8, out_of_time=True), "its gain is not known"),
        (advice_with(0.5, out_of_time=True), "its gain is not known"),
        (advice_with(1.3), "nothing that was tried makes it faster"),
        (advice_with(1.0, data=0.8), "waits for data 80% of the time, so compile cannot help"),
    ],
)
def test_only_a_gain_that_fresh_runs_confirm_is_the_headline(advice, headline):
    assert headline in str(advice)
    assert ("Make this change" in repr(advice)) == ("if you" in str(advice))
    assert "<b>" not in advice.to_html()
