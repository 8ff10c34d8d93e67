"""The engine that recipes and scripts share: its runs, its checklist, and what a notebook gets."""

import copy
import html
import json
import re
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import training
import user_scripts
from compile_cookbook import Result
from compile_cookbook.check.runs import Runs
from compile_cookbook.commands.check import report
from compile_cookbook.core.recording import Recording
from compile_cookbook.core.spec import RunSpec
from compile_cookbook.instrument.changes import FixedDropoutMasks, Inspect, RoundingNoise
from compile_cookbook.report.checklist import TITLES


def statuses(result):
    return {line.question.value: line.status for line in result.checklist}


def test_equal_specifications_are_one_run(tmp_path):
    class Counted(Runs):
        def _launch(self, spec, store, followed):
            return Recording(returned=[store.name, followed and followed.name])

    runs, eager = Counted(tmp_path), RunSpec("eager", compiled=False, world_size=2)
    noisy = replace(eager, label="noisy", follows=eager).changed(
        RoundingNoise(1), FixedDropoutMasks()
    )
    assert runs.get(noisy).returned == ["run2-noisy", "run1-eager"]
    same = replace(eager, label="other", follows=eager).changed(
        FixedDropoutMasks(), RoundingNoise(-1)
    )
    assert runs.get(same.changed(RoundingNoise(1), Inspect()).without(Inspect)) is runs.get(noisy)
    assert runs.get(replace(noisy, repetition=1)) is not runs.get(noisy) and len(runs) == 3


def test_the_checklist_is_the_same_everywhere(tmp_path):
    result = user_scripts.check(user_scripts.write(tmp_path, data="x = torch.ones(8, 16)"))
    assert statuses(result) == {
        "compiled_code_ran": "ok",
        "matches_eager": "ok",
        "matches_one_process": "skipped",
        "replicas_agree": "ok",
        "data_and_updates": "warning",
        "loads_and_copies": "ok",
        "checkpoint_loads": "skipped",
        "resumes_correctly": "skipped",
    }
    assert "4 of 4 parameters" in result.checklist[1].text
    files = {"json": tmp_path / "result.json", "junit_xml": tmp_path / "junit.xml"}
    report(result, console := Console(record=True, soft_wrap=True), refused=(), **files)
    terminal, page = console.export_text(), html.unescape(result._repr_html_())
    _, *cases = ElementTree.parse(files["junit_xml"]).iter("testcase")
    assert Result.load(files["json"]).checklist == result.checklist
    for line, case in zip(result.checklist, cases, strict=True):
        title = TITLES[line.question]
        assert re.search(f"{line.status} +{title} +{re.escape(line.text)}", terminal)
        assert f"{title}.</b> {line.text}" in page
        assert case.get("name").endswith(title) and line.text in "".join(case.itertext())
        assert (case.find("skipped") is not None) == (line.status == "skipped")


def test_a_quick_check_asks_three_questions_and_searches_for_no_cause(tmp_path):
    forward = "x = x * (1.1 if torch.compiler.is_compiling() else 1)"
    script = user_scripts.write(tmp_path, forward=forward, data="x = torch.ones(8, 16)")
    result = user_scripts.check(script, quick=True, find_cause=True)
    asked = {name: status for name, status in statuses(result).items() if status != "skipped"}
    assert asked == {"compiled_code_ran": "ok", "matches_eager": "failed", "replicas_agree": "ok"}
    assert (result.verdict, result.cause, result.warnings) == ("mismatch", None, [])


def test_a_job_that_fails_says_which_questions_it_never_reached(tmp_path):
    result = user_scripts.check(user_scripts.write(tmp_path, seed="1 / 0"))
    first, *others = result.checklist
    assert (first.question, first.status, first.text) == ("job_runs", "failed", result.reason)
    assert {line.status for line in others} == {"skipped"} and all(line.text for line in others)


class Skewed(nn.GELU):
    def forward(self, x):
        return super().forward(x) * (1.1 if torch.compiler.is_compiling() else 1)


def test_a_recipe_gets_the_cause_of_a_fault():
    result = training.check(settings={"model": training.tiny(partial(training.Net, Skewed))})
    assert (result.cause.part, result.cause.module) == ("Dynamo", "middle"), repr(result)
    assert "on the forward of middle" in result.fix
    assert statuses(result)["matches_one_process"] == "failed"


def test_a_recipe_gets_the_fix_of_a_known_fault():
    result = training.check(prepare=lambda model, job: torch.compile(model, backend=job.backend))
    assert "not-synchronised" in result.troubleshooting
    assert statuses(result)["replicas_agree"] == "failed"


def compile_the_head(model, job):
    model.last = torch.compile(model.last, backend=job.backend)
    return DDP(model)


def with_an_ema(job, from_the_wrapper):
    held = {}

    def prepare(model, job):
        held.update(ema=copy.deepcopy(model), model=training.compile_then_wrap(model, job))
        return held["model"]

    def update(plain, job, step):
        trained = dict((held["model"] if from_the_wrapper else plain).named_parameters())
        for name, average in held["ema"].named_parameters():
            average.data.lerp_(trained.get(name, average).data, 0.5)

    training.train(job, prepare, after_step=update)


def saving(job):
    def prepare(model, job):
        job.wrapped = training.compile_then_wrap(model, job)
        return job.wrapped

    training.train(job, prepare)
    job.record_checkpoint(job.wrapped.module.state_dict())


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (partial(training.train, prepare=compile_the_head), ["little_compiled"]),
        (partial(with_an_ema, from_the_wrapper=True), ["prefix_in_copy"]),
        (partial(with_an_ema, from_the_wrapper=False), []),
        (saving, ["checkpoint_does_not_load"]),
    ],
)
def test_a_recipe_gets_warnings(function, kinds):
    result = training.check(function)
    assert (result.verdict, [one.kind for one in result.warnings]) == ("pass", kinds), repr(result)
    assert list(statuses(result).values()).count("warning") == len(kinds)
    assert str(result) == "case: pass" and ("warning" in result.heading) == bool(kinds)
    assert len(json.loads(result.to_json())["warnings"]) == len(kinds)


def test_a_failing_recipe_computes_its_reference_once(tmp_path):
    class Counting(training.Net):
        def forward(self, x):
            if not torch.compiler.is_compiling() and x.dtype == torch.float64:
                with (tmp_path / "passes").open("a") as file:
                    file.write("x")
            return super().forward(x)

    def double(model, job, step):
        model.first.weight.grad *= 2

    result = training.check(before_step=double, settings={"model": training.tiny(Counting)})
    assert (result.verdict, result.without_compile_too) == ("mismatch", True)
    assert len((tmp_path / "passes").read_text()) == result.steps * result.world_size


def test_a_job_that_fails_only_in_eager_mode_is_not_judged(tmp_path):
    forward = "if not torch.compiler.is_compiling():\n    raise MemoryError"
    result = user_scripts.check(user_scripts.write(tmp_path, forward=forward))
    assert (result.verdict, statuses(result)["job_runs"]) == ("inconclusive", "unknown")


def test_a_copy_that_could_not_be_judged_is_not_ok(tmp_path):
    wrap = "ema = __import__('copy').deepcopy(net)\nmodel = fast(net)"
    loop = user_scripts.DEFAULTS["loop"] + "\ndict(model.named_parameters())['_orig_mod.last.bias']"
    result = user_scripts.check(user_scripts.write(tmp_path, wrap=wrap, loop=loop), world_size=1)
    assert (result.verdict, statuses(result)["loads_and_copies"]) == ("pass", "skipped")


def test_the_compilers_symbolic_tensors_are_not_taken_for_a_copy():
    def dynamic(model, job):
        return DDP(torch.compile(model, backend=job.backend, dynamic=True))

    result = training.check(prepare=dynamic)
    assert (result.verdict, statuses(result)["loads_and_copies"]) == ("pass", "skipped")
