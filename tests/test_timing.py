"""Timing machinery. Nothing here asserts that one variant is faster than another."""

import os
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import published
import speed_tables
from compile_cookbook import CheckFailed, Cookbook, UsageError
from compile_cookbook.commands.sweep.folder import Finished, Folder
from compile_cookbook.core.formats.timings import OnLink, Span, Variant
from compile_cookbook.launch.frameworks import nodes
from compile_cookbook.report.result import Timing
from compile_cookbook.report.timing import plots
from compile_cookbook.report.timing.tables import conclusion
from compile_cookbook.timing import trace
from compile_cookbook.timing.link import Link
from training import tiny, train

ROOT = Path(__file__).parents[1]


def no_wrapper(model, job):
    return torch.compile(model, backend=job.backend)


def queueing():
    tc = shutil.which("tc", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return tc and subprocess.run([tc, "qdisc", "show", "dev", "lo"], capture_output=True).stdout


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    settings = {"device": "cpu", "variant_backend": "eager", "model": tiny(), "steps": 2}
    results = tmp_path_factory.mktemp("results")
    book = Cookbook("tests", **settings, rounds=2, link_mbit=100, results_dir=results)
    check = partial(book.check, recommended=False)
    check("<eager>", partial(train, prepare=lambda model, job: DDP(model)))
    check("wrong", partial(train, prepare=no_wrapper))
    check("alone", partial(train, prepare=no_wrapper), label="No `DDP`", world_size=1)
    return book


@pytest.mark.slow
def test_only_what_passed_is_timed_traced_and_stored(book):
    before = queueing()
    timing = book.time("case", ["<eager>", "wrong"], bound="alone")
    assert queueing() == before
    assert [variant.name for variant in timing.variants] == ["<eager>", "alone"]
    assert timing.left_out["wrong"].startswith("mismatch")
    eager, alone = timing.variants
    assert (alone.label, alone.recommended) == ("No `DDP`", False)
    assert (eager.cold_seconds, alone.cold_seconds > 0, alone.peak_bytes > 0) == (None, True, True)
    for link in timing.links:
        assert len(timing.speed("alone", link)) == 2
        lanes = [{span.lane for span in variant.on(link).trace} for variant in timing.variants]
        compute = {"forward", "backward", "optimizer"}
        assert lanes == [compute | {"collective"}, compute]
    (path,) = book.settings.results_dir.glob("timings/*.case.json")
    assert Timing.load(path) == timing
    html = timing._repr_html_()
    assert "<eager>" not in html and html.count("<svg") == 2 * len(timing.links)


@pytest.mark.slow
@pytest.mark.skipif(bool(nodes.obstacle()), reason="no network namespaces or no iproute2 here")
def test_the_ranks_train_on_a_shaped_link_and_on_an_unshaped_one(book, tmp_path):
    def look(model, job, step):
        if step > 2 and job.rank == 0:  # Past the check's own steps.
            with (tmp_path / "seen").open("ab") as file:
                file.write(queueing())

    book.check("looks", partial(train, after_step=look), recommended=False)
    timing = book.time("link", ["looks"], cold=False)
    assert (timing.links, timing.notes) == (["100 Mbit", "unshaped"], [])
    shaped = [
        "tbf" in line and "100Mbit" in line for line in (tmp_path / "seen").read_text().splitlines()
    ]
    assert [key for key, _ in groupby(shaped)] == [False, *[True, False] * 3]  # 2 rounds, 1 trace.


@pytest.mark.slow
def test_a_comparison_that_would_mislead_is_refused(book):
    with pytest.raises(UsageError, match="Unknown check 'nothing'"):
        book.time("case", ["<eager>", "nothing"])
    with pytest.raises(UsageError, match="alone has world_size=1"):
        book.time("case", ["<eager>", "alone"])
    with pytest.raises(CheckFailed, match="baseline did not pass"):
        book.time("case", ["wrong", "<eager>"])


@pytest.mark.slow
def test_a_rank_that_fails_while_timed_is_named(book):
    def tires(model, job, step):
        if step > 2 and job.rank == 1:
            raise KeyError("after the check's steps")

    book.check("tires", partial(train, after_step=tires), recommended=False)
    with pytest.raises(CheckFailed, match="tires, rank 1: KeyError"):
        book.time("case", ["tires"], cold=False)


def test_a_link_outside_a_namespace_of_our_own_is_not_shaped(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    before, link = queueing(), Link(1000)
    assert link.names == ["unshaped"] and link.obstacle and queueing() == before


def event(category, name, start, end, correlation=None):
    times = {"ts": 1000 * start, "dur": 1000 * (end - start)}
    return {"ph": "X", "cat": category, "name": name, **times, "args": {"correlation": correlation}}


def test_a_gpu_kernel_belongs_to_the_phase_that_launched_it():
    host = [
        event("user_annotation", trace.STEP, 0, 100),
        event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 10, 20),
        *(event("cuda_runtime", "launch", at, at + 1, at) for at in (5, 12, 15, 25)),
    ]
    kernels = [
        ("mm", 6, 30, 5),
        ("mm", 30, 70, 12),
        ("ncclDevKernel", 60, 80, 15),
        ("add", 80, 90, 25),
    ]
    spans = trace.spans(host + [event("kernel", *kernel) for kernel in kernels])
    lanes = [
        ("forward", 6, 30),
        ("backward", 30, 70),
        ("optimizer", 80, 90),
        ("collective", 60, 80),
    ]
    assert spans == [Span(*lane) for lane in lanes]
    assert OnLink("any", trace=spans).hidden_share == 0.5


def test_waiting_inside_a_compiled_backward_pass_is_not_overlap():
    host = [
        event("user_annotation", trace.STEP, 0, 100),
        event("cpu_op", "Torch-Compiled Region: 0/0", 0, 90),
        event("cpu_op", "Torch-Compiled Region: !0/7/0", 20, 90),
        event("user_annotation", "gloo:all_reduce", 40, 80),
        event("cpu_op", "_c10d_functional::wait_tensor", 50, 80),
    ]
    lanes = [("forward", 0, 20), ("backward", 20, 50), ("backward", 80, 90), ("collective", 40, 80)]
    assert trace.spans(host) == [Span(*lane) for lane in lanes]
    assert OnLink("any", trace=trace.spans(host)).hidden_share == 0.25


STEADY, FAST, SLOW = [1.0] * 8, [0.8] * 8, [2.0] * 8
NOISY = [0.7, 1.2] * 4  # Its median is faster than STEADY, but it wins only every other round.


def made_up(recommended=("b",), device="cpu", link="1 Gbit", **seconds):
    """Return a timing with these step times. The variant `limit` has no communication."""
    variants = [
        Variant(name, "pass", 1, links=[OnLink(link, times)], label=f"`{name}`")
        for name, times in seconds.items()
    ]
    return replace(
        Timing.load(ROOT / "results/timings/tuning.small.json"),
        device=device,
        variants=[replace(one, recommended=one.name in recommended) for one in variants],
        all_reduce=[OnLink(link, [0.5])],
        bound="limit" if "limit" in seconds else None,
    )


@pytest.mark.parametrize(
    ("timing", "sentences"),
    [
        (
            {"a": STEADY, "b": FAST, "limit": [0.1] * 8},
            "the fastest order is “`b`”. The recommended order, “`b`”, runs at 1.25 times the "
            "speed of the baseline, “`a`”.",
        ),
        (
            {"a": STEADY, "b": NOISY},
            "both orders tie within noise. The recommended order, “`b`”, runs at 1.13 times the "
            "speed of the baseline, “`a`”, and that difference is within noise.",
        ),
        (
            {"a": STEADY, "b": SLOW, "c": NOISY},
            "the fastest order is “`c`”, but it ties within noise with “`a`”. The recommended "
            "order, “`b`”, runs at 0.50 times the speed of the baseline, “`a`”.",
        ),
        (
            {"a": STEADY, "c": NOISY, "d": STEADY, "e": SLOW},
            "every order except “`e`” ties within noise with the fastest, “`c`”.",
        ),
        (
            {"b": STEADY, "c": FAST},
            "the fastest order is “`c`”. The recommended order is the baseline, “`b`”.",
        ),
        (
            {"a": STEADY, "b": FAST, "recommended": ("a", "b")},
            "the fastest order is “`b`”. “`b`” runs at 1.25 times the speed of the baseline, "
            "“`a`”.",
        ),
        ({"b": STEADY, "limit": FAST}, "the only order that was timed is “`b`”."),
    ],
)
def test_the_conclusion_names_the_fastest_order_and_those_that_tie_with_it(timing, sentences):
    where = "On 2 CPU ranks with an emulated 1 Gbit link"
    assert conclusion(made_up(**timing)) == f"{where}, {sentences}"


def test_the_conclusion_says_where_it_ran_and_needs_enough_rounds():
    on_gpus = made_up(device="cuda", link="unshaped", a=STEADY, b=FAST)
    assert conclusion(on_gpus).startswith("On 2 GPU ranks, the fastest order is")
    assert "names no fastest order" in conclusion(made_up(a=STEADY[:2], b=FAST[:2]))


def test_the_report_marks_the_recommended_order_and_the_limit():
    html = made_up(a=STEADY, b=NOISY, limit=FAST)._repr_html_()
    assert html.index("tie within noise") < html.index("<svg") < html.index("<details")
    assert "<b><code>b</code> (recommended)</b>" in html
    assert "<code>limit</code> (a limit, not an order)" in html
    assert [html.count(paint) for paint in (plots.RECOMMENDED, plots.LIMIT)] == [1, 1]
    assert "`" not in html and " open" not in html


def test_a_timing_from_before_labels_shows_its_names_in_words():
    old = Timing.load(ROOT / "results/timings/causes.no_last_bucket.json")
    assert "no last bucket (a limit, not an order)" in old._repr_html_()


def test_the_best_setting_is_chosen_on_rounds_that_are_not_reported():
    stored = Timing.load(ROOT / "results/timings/tuning.small.json")
    times = {"eager": [4, 4, 4, 4], "recipe a": [1, 9, 1, 9], "recipe b": [2, 2, 2, 2]}
    variants = [Variant(n, "pass", 1, links=[OnLink("1 Gbit", s)]) for n, s in times.items()]
    assert speed_tables.best(replace(stored, variants=variants), "recipe") == "recipe a"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_sweeps_timings_reach_the_gpu_table_only_from_a_gpu(device, tmp_path):
    (cell := tmp_path / "cell").mkdir()
    shutil.copy(ROOT / "tests/data/schema1.json", cell)
    replace(Timing.load(ROOT / "results/timings/tuning.small.json"), device=device).save(cell)
    finished = Finished("overlap", "overlap", {}, 0, directory="cell", files=["schema1.json"])
    Folder(tmp_path).store_listing([finished])
    published.store("gpu", tmp_path, tmp_path / "sweeps")
    assert ("| small | 2 | 24 |" in speed_tables.gpu_speed(tmp_path / "sweeps")) == (
        device == "cuda"
    )
