"""Seeded property tests of the judge's pure functions."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compile_cookbook.core.formats.results import Comparison, Failure, RankFacts
from compile_cookbook.core.recording import Recording, Step, TensorRecord, in_memory
from compile_cookbook.core.topology import Layout, Topology
from compile_cookbook.judge import measure, tolerances
from compile_cookbook.judge.assemble import assemble
from compile_cookbook.judge.compare import Expected, compare_step
from compile_cookbook.judge.decide import Evidence, decide, first_finding, worst_by_step
from compile_cookbook.judge.measure import Tolerance
from compile_cookbook.judge.tolerances import Precision
from compile_cookbook.report.sentences import verdict as wording


@st.composite
def tensors(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.lists(st.integers(2, 6), min_size=1, max_size=3))
    scale = 10.0 ** draw(st.integers(-12, 12))
    return scale * torch.randn(shape, generator=generator, dtype=torch.float64)


def judged(actual, expected, rounding=0.0):
    tolerance = tolerances.for_rounding({"w": measure.rms(expected)}, {"w": rounding}, Precision())[
        "w"
    ]
    return measure.compare(1, 0, "gradient", "w", actual, expected, tolerance)


precisions = st.sampled_from([Precision(), Precision(all_low=True)])
magnitudes = st.floats(1e-9, 1e9)


@given(tensors())
def test_float32_rounding_passes_at_any_scale(tensor):
    assert judged(tensor, tensor).error == 0
    assert not judged(tensor.float(), tensor).failed


@given(tensors(), st.floats(1e-3, 10), st.sampled_from([-1, 1]))
def test_a_thousandth_fails_at_any_scale_and_its_factor_is_found(tensor, amount, sign):
    row = judged(tensor * (1 + sign * amount), tensor)
    assert row.failed
    assert row.error == pytest.approx(amount)
    assert row.scale == pytest.approx(1 + sign * amount, abs=1e-9)


@given(tensors(), st.sampled_from([math.nan, math.inf, -math.inf]), st.data(), magnitudes)
def test_one_non_finite_element_fails_whatever_the_allowance(tensor, bad, data, rounding):
    broken = tensor.clone()
    broken.view(-1)[data.draw(st.integers(0, tensor.numel() - 1))] = bad
    assert judged(broken, tensor, rounding).problem == "is not finite"
    assert not judged(tensor, broken).judgeable


@given(tensors())
def test_none_and_other_shapes_are_findings(tensor):
    tolerance = Tolerance(1.0, 1e-3, True)
    assert judged(None, tensor).failed
    assert judged(tensor[None], tensor).failed
    assert measure.compare(1, 0, "gradient", "w", tensor, None, tolerance).failed
    assert not measure.compare(1, 0, "gradient", "w", None, None, tolerance).failed


@given(st.lists(tensors(), min_size=1, max_size=4))
def test_pooled_rms_is_the_rms_of_everything(parts):
    pooled = measure.pooled_rms((measure.rms(part), part.numel()) for part in parts)
    assert pooled == pytest.approx(measure.rms(torch.cat([part.flatten() for part in parts])))


@given(
    st.dictionaries(st.text(), st.tuples(magnitudes, st.integers(1, 999)), min_size=1), precisions
)
def test_no_size_shrinks_or_vanishes(sizes, precision):
    limits = precision.of("any")
    sizes = {**sizes, "a true zero": (0.0, 4)}
    whole = measure.pooled_rms(sizes.values())
    found = tolerances.reference_sizes(sizes, precision)
    assert found["a true zero"] == whole
    for name, (size, _) in sizes.items():
        assert max(size, limits.least_size * whole) <= found[name] <= max(size, whole)


@given(st.lists(st.floats(0, 10), min_size=1, max_size=9), st.floats(1, 100), precisions)
def test_the_allowance_has_a_floor_a_cap_and_grows_with_rounding(errors, factor, precision):
    limits = precision.of("any")
    rounding = {str(index): error for index, error in enumerate(errors)}
    sizes = dict.fromkeys(rounding, 1.0)
    more = tolerances.for_rounding(
        sizes, {name: e * factor for name, e in rounding.items()}, precision
    )
    for name, tolerance in tolerances.for_rounding(sizes, rounding, precision).items():
        assert max(limits.floor, rounding[name]) <= tolerance.relative <= more[name].relative
        assert tolerance.judgeable == (tolerance.relative <= limits.cap)


@given(st.sets(st.text()), st.sets(st.text()))
def test_every_name_that_one_side_lacks_is_a_finding(have, want):
    for table in ("gradients", "buffers"):
        own, theirs = (
            Step(**{table: in_memory(dict.fromkeys(n, torch.ones(2)))}) for n in (have, want)
        )
        rows = compare_step([own], Expected(1, Topology(1), [theirs], Precision(), 1.0))
        assert {row.name for row in rows if row.failed} == have ^ want


@given(tensors(), st.integers(1, 4), st.integers(1, 3), st.booleans(), st.data())
def test_shards_come_back_as_one_copy_for_each_replica(tensor, shards, replicas, flat, data):
    view = tensor.flatten() if flat else tensor
    cut, tables = data.draw(st.integers(0, view.dim() - 1)), []
    for rank in range(shards * replicas):
        own = range(rank % shards, view.size(cut), shards)  # Strided, uneven, and maybe empty.
        shard = [(range(size),) for size in view.shape]
        shard[cut] = tuple(range(index, index + 1) for index in own)
        values = in_memory({"w": view.index_select(cut, torch.tensor(own, dtype=int))})["w"].values
        tables.append({"w": TensorRecord(values, Layout(tuple(tensor.shape), tuple(shard), flat))})
    copies = assemble(tables)["w"]
    assert len(copies) == replicas
    assert all(copy.covered and torch.equal(copy.load(), tensor) for copy in copies)


def test_a_bf16_tensor_does_not_raise_the_median_of_float32_ones():
    precision = Precision(low_names=frozenset("ab"))
    found = tolerances.for_rounding(dict.fromkeys("abc", 1.0), {"a": 0.01, "b": 0.01}, precision)
    assert [found[name].relative for name in "abc"] == [0.04, 0.04, 5e-5]


STEPS, RANKS = 3, 2
FACTS = RankFacts(compiled_share=1.0, graphs=1, losses=[3.0, 2.0, 1.0])
CLEAN = [
    Comparison(step, rank, "gradient", "w", 0.0, 1e-4)
    for step in range(1, STEPS + 1)
    for rank in range(RANKS)
]
CONTROL = Recording(ranks=[replace(FACTS, graphs=0, compiled_share=0.0)] * RANKS)
rows = st.builds(
    Comparison,
    step=st.integers(1, STEPS),
    rank=st.integers(0, RANKS - 1),
    kind=st.sampled_from(["loss", "gradient", "update", "buffer", "replica"]),
    name=st.sampled_from("abc"),
    error=st.sampled_from([0.0, 1e-5, 1e-4, 1e-2, math.inf]),
    allowance=st.just(1e-4),
    judgeable=st.booleans(),
    problem=st.sampled_from([None, None, None, "is None"]),
)


def evidence(comparisons, facts=(FACTS,) * RANKS, eager_run=CLEAN, **more):
    return Evidence(
        Recording(ranks=list(facts), **more), CONTROL, comparisons, eager_run, [STEPS] * RANKS
    )


@given(st.lists(rows, max_size=4), st.lists(st.booleans(), min_size=RANKS, max_size=RANKS))
def test_a_pass_needs_all_of_its_conditions(extra, compiled):
    facts = [replace(FACTS, compiled_share=float(ran), graphs=int(ran)) for ran in compiled]
    verdict = decide(evidence(CLEAN + extra, facts)).verdict
    if any(row.problem or row.error > row.allowance for row in extra):
        assert verdict == "mismatch"
    elif not all(row.judgeable for row in extra):
        assert verdict == "inconclusive"
    else:
        assert verdict == ("pass" if all(compiled) else "not_compiled")


@given(st.sets(st.sampled_from(CLEAN), max_size=len(CLEAN) - 1))
def test_a_gap_in_the_comparisons_is_never_a_pass(some):
    assert decide(evidence(list(some))).verdict == "inconclusive"


@given(st.lists(rows), st.randoms())
def test_the_culprit_is_the_earliest_in_any_order(found, random):
    culprit = first_finding(found)
    other = first_finding(random.sample(found, len(found)))
    assert (culprit is None) == (other is None) == (not any(row.failed for row in found))
    if culprit:
        assert (culprit.step, culprit.kind, culprit.rank) == (other.step, other.kind, other.rank)
        assert culprit.step == min(row.step for row in found if row.failed)


@given(st.lists(rows))
def test_the_summary_hides_no_failure(found):
    failing = {(row.step, row.kind) for row in found if row.failed}
    assert {(row.step, row.kind) for row in worst_by_step(found) if row.failed} == failing


@given(st.lists(rows), st.booleans(), st.text())
def test_a_failed_rank_outranks_the_numbers(found, timed_out, message):
    failures = [
        Failure(1, f"ValueError: {message}", "a stack", "running" if timed_out else "failed")
    ]
    given = evidence(CLEAN + found, failures=failures, timed_out=timed_out)
    decision = decide(given)
    assert decision.verdict == ("timeout" if timed_out else "error")
    assert "rank 1" in wording.reason(decision, given, 60)
    assert "\n" not in wording.reason(decision, given, 60)


@given(st.integers(1, STEPS), st.integers(1, STEPS))
def test_the_control_shares_the_blame_only_if_it_is_wrong_as_early(step, control_step):
    wrong = Comparison(step, 0, "gradient", "w", 1.0, 1e-4)
    eager_run = [*CLEAN, replace(wrong, step=control_step)]
    decision = decide(evidence([*CLEAN, wrong], eager_run=eager_run))
    assert decision.without_compile_too == (control_step <= step)


@pytest.mark.parametrize(
    ("summary", "told"),
    [
        (
            "Failed: backend raised:\nTypeError: no\n\nA hint",
            "Failed: backend raised: TypeError: no",
        ),
        ("RuntimeError: \nA line that\nwraps.\n\nMore", "RuntimeError: A line that wraps"),
        ("Unsupported: Call\n  Explanation: long", "Unsupported: Call"),
    ],
)
def test_an_error_is_told_in_one_whole_sentence(summary, told):
    assert wording.what_happened(Failure(0, summary, "", exception="Any")) == f"raised {told}"
