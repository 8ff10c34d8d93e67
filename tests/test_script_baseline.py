"""The list of graph breaks and recompiles, and `check --baseline`, which compares two lists."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from compile_cookbook import Result, UsageError
from compile_cookbook.cli import main
from compile_cookbook.core.formats.results import GraphBreak, Recompile
from compile_cookbook.report import events
from compile_cookbook.script.earlier_result import EarlierResult
from user_scripts import check, write

RELEASED = Path(__file__).parent / "data/released/c21d681/results"
BLOCKS = """
    class Block(nn.Linear):
        def forward(self, x):
            x = super().forward(x).tanh()
            self.largest = x.max().item()
            return x + 1
    self.blocks = nn.ModuleList(Block(32, 32) for _ in range(3))
"""
FORWARD = "x = self.blocks[2](self.blocks[1](self.blocks[0](x)))"


def line_of(path, text):
    return f"train.py:{1 + path.read_text().partition(text)[0].count(chr(10))}"


@pytest.mark.slow
def test_breaks_are_counted_explained_and_ranked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forward = f"{FORWARD}\nx = x.sin()\nif rank == 0: print('here')"
    path = write(tmp_path, layers=BLOCKS, forward=forward, data="x = x[: 4 + step % 2]")
    result = check(path, quick=True)
    item, printed, *recompiles = events.ranked(result.ranks)
    assert item.title == f"Graph break at {line_of(path, '.item()')}, 3 times in a step"
    assert item.code == "self.largest = x.max().item()" and "Python number" in item.why
    assert (
        item.link.startswith("https://")
        and "capture_scalar" in dict(item.lines())["PyTorch's hint"]
    )
    assert printed.title.endswith(f"{line_of(path, 'print(')}, once in a step, only on rank 0")
    assert recompiles and all("size mismatch" in dict(one.lines())["Guard"] for one in recompiles)
    assert "The ranks compiled different graphs" in repr(result) and item.title in repr(result)


@pytest.mark.slow
def test_a_moved_line_passes_and_a_new_break_fails_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*options, **parts):
        path = write(tmp_path, **{"layers": BLOCKS, "forward": FORWARD} | parts)
        return CliRunner().invoke(main, ["check", "--quick", *options, str(path)])

    assert run("--json", "before.json").exit_code == 0
    moved = run("--baseline", "before.json", layers=f"\n    self.unused = 1\n{BLOCKS}")
    assert moved.exit_code == 0 and "no new graph break" in moved.output, moved.output
    assert "different graphs" not in moved.output
    forward = f"{FORWARD}\nprint(x.shape)"
    worse = run("--baseline", "before.json", "--junit", "out.xml", forward=forward)
    assert worse.exit_code == 1 and "pass, but worse than the baseline" in worse.output
    assert f"new graph break at {line_of(tmp_path / 'train.py', 'print(')}" in worse.output
    assert "Keeps the baseline" in (tmp_path / "out.xml").read_text()


def at(line, code="y = x.item()", reason="item"):
    return GraphBreak(reason, f"train.py:{line}", kind=reason, code=code)


def guard(step, text):
    return Recompile(step, "forward", text, "train.py:9", "def forward(self, x):")


def regressions(before, now, ignored=()):
    results = [Result.load(RELEASED / "warning.json") for _ in range(2)]
    for result, fields in zip(results, (before, now), strict=True):
        fields = dict(fields)
        result.warnings *= fields.pop("warnings", 1)
        result.ranks = [replace(facts, **copy.deepcopy(fields)) for facts in result.ranks]
    return EarlierResult("before.json", results[0], ignored).compared_with(results[1]).regressions


SIZE = "tensor 'x' size mismatch at index 0. expected {}, actual 4"


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({"breaks": [at(5)]}, {"breaks": [at(50)]}),
        ({"breaks": [at(5)]}, {"breaks": [at(5, "yy = x.item()")]}),
        ({"breaks": [at(5), at(6, "print()", "print")]}, {"breaks": [at(5)]}),
        ({"breaks": [GraphBreak("item", "train.py:5")]}, {"breaks": [at(7)]}),
        ({"recompiles": [guard(2, SIZE.format(8))]}, {"recompiles": [guard(3, SIZE.format(16))]}),
        ({"recompiles": []}, {"recompiles": [guard(1000, SIZE.format(8))]}),
        ({"compiled_share": 0.8}, {"compiled_share": 0.9, "warnings": 0}),
    ],
)
def test_what_is_no_regression(before, now):
    assert regressions(before, now) == []


@pytest.mark.parametrize(
    ("before", "now", "named"),
    [
        ({"breaks": [at(5)]}, {"breaks": [at(3), at(5)]}, "graph break at train.py:3"),
        ({"breaks": [at(5)]}, {"breaks": [at(5, "z = w.item()"), at(6)]}, "train.py:5 (`z = w"),
        ({"breaks": [at(5)]}, {"breaks": [at(5, "print()", "print")]}, "`print()`"),
        ({"breaks": [at(5)]}, {"breaks": [replace(at(5), left_eager="f")]}, "leaves all of f"),
        ({"recompiles": []}, {"recompiles": [guard(2, "self.n == 1")]}, "self.n == 1"),
        (
            {"recompiles": [guard(2, SIZE.format(8))]},
            {"recompiles": [guard(2, SIZE.format(8)), guard(3, SIZE.format(6))]},
            "recompile at step 3",
        ),
        ({"breaks": [at(5)]}, {"breaks": [at(5, "log(loss.mean().item())")]}, "log(loss"),
        ({"compiled_share": 1.0}, {"compiled_share": 0.9}, "from 100.0% to 90.0%"),
        ({"warnings": 0}, {}, "new warning"),
    ],
)
def test_a_regression_is_named(before, now, named):
    (found,) = regressions(before, now)
    assert named in found


def test_an_ignored_warning_is_no_regression():
    kind = Result.load(RELEASED / "warning.json").warnings[0].kind
    assert regressions({"warnings": 0}, {}, ignored=[kind]) == []


def test_a_file_that_cannot_be_a_baseline_is_refused(tmp_path):
    good = str(shutil.copy(RELEASED / "warning.json", tmp_path))
    (tmp_path / "text.json").write_text("text")
    for file, outputs, message in [
        (tmp_path / "missing.json", [], "is not a file"),
        (tmp_path / "text.json", [], "cannot be read"),
        (RELEASED / "cause.json", [], "must be a pass"),
        (good, [None, good], "would be overwritten"),
    ]:
        with pytest.raises(UsageError, match=message):
            EarlierResult.read(file, outputs=outputs)
