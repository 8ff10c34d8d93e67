"""Result files, reports and exit statuses."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from compile_cookbook import Result, UsageError
from compile_cookbook.commands.status import gravest, status_of
from compile_cookbook.core.formats.results import (
    Bucket,
    CheckpointFault,
    Failure,
    GraphBreak,
    Note,
    Obstacle,
    Recompile,
)
from compile_cookbook.core.system.paths import portable
from compile_cookbook.report.sentences import verdict as wording

CONTRACT = {
    *("schema", "name", "recommended", "verdict", "reason", "world_size", "backend"),
    *("optimize_ddp", "device", "versions", "compiled_graphs"),
}


@pytest.fixture
def stored(root):
    """A file that a real run wrote in schema 1. Every later version must open it."""
    return root / "tests/data/schema1.json"


@pytest.fixture
def result(stored):
    return Result.load(stored)


def test_a_file_has_the_documented_fields(result):
    assert json.loads(result.to_json()).keys() >= CONTRACT
    assert result.culprit.name in repr(result)


def test_the_headline_tells_one_error_from_another(result):
    def headline(summary):
        return replace(
            result, name="trap", verdict="error", failures=[Failure(0, summary, "")]
        ).headline

    assert headline("KeyError: rank 1 at 0x7f") == "trap: error (KeyError: rank N at N)"
    assert headline("RuntimeError: Expected to have") != headline("RuntimeError: Shapes differ")
    assert result.headline == str(result)


def test_every_kind_has_its_sentence():
    only_in_older_files = {Note.SAME_LOSS, Note.NO_REFERENCE}
    assert wording.SENTENCES.keys() == {*Obstacle, *Note, *CheckpointFault} - only_in_older_files
    assert len(wording.SENTENCES) == len(Obstacle) + len(Note) + len(CheckpointFault) - 2


def test_non_finite_numbers_stay_valid_json(result, tmp_path):
    result.culprit = replace(result.culprit, error=math.inf)
    result.worst[0] = result.culprit
    result.ranks[0].losses[0] = math.nan
    path = result.save(tmp_path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    loaded = Result.load(path)
    assert loaded.culprit.error == math.inf
    assert math.isnan(loaded.ranks[0].losses[0])
    assert "<svg" in loaded._repr_html_()


@pytest.mark.parametrize("content", ["", "[]", '{"schema": 1}', '{"schema": 99}'])
def test_other_files_are_refused_by_name(content, tmp_path):
    (tmp_path / "odd.json").write_text(content)
    with pytest.raises(UsageError, match=r"odd\.json cannot be read"):
        Result.load(tmp_path / "odd.json")


def test_saving_at_once_loses_nothing(result, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: replace(result, seed=seed).save(tmp_path), range(40)))
    assert sorted(Result.load(path).seed for path in tmp_path.iterdir()) == list(range(40))


def test_a_failed_write_leaves_no_file(result, tmp_path, monkeypatch):
    def disk_full(descriptor):
        assert list(tmp_path.glob("*.json")) == []
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        result.save(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_name_cannot_leave_the_directory(result, tmp_path):
    path = replace(result, recipe="..", name="/../x").save(tmp_path / "results")
    assert list((tmp_path / "results").glob("*.json")) == [path]


def test_text_from_users_stays_text(result):
    markup = '<img src=x onerror="alert(1)"> $x$ &amp;'
    row = replace(result.culprit, name=markup, problem=markup)
    bucket = Bucket(0, 1, [markup])
    facts = replace(
        result.ranks[0],
        nesting=markup,
        breaks=[GraphBreak(markup, markup)],
        recompiles=[Recompile(2, markup, markup)],
        splits=[[bucket]],
        ddp_buckets=[bucket],
    )
    words = dict.fromkeys(("name", "reason", "backend", "mode"), markup)
    result = replace(result, **words, notes=[markup], worst=[row], ranks=[facts])
    result.failures = [Failure(0, markup, markup)]
    for html in (result._repr_html_(), result.buckets()._repr_html_()):
        tags, texts, parser = [], [], HTMLParser()
        parser.handle_starttag = lambda tag, attributes, tags=tags: tags.append(tag)
        parser.handle_data = texts.append
        parser.feed(html)
        assert "img" not in tags
        assert markup in "".join(texts)


def test_paths_of_this_machine_are_taken_out():
    text = (
        f'File "{pytest.__file__}", File "/tmp/ipykernel_12/345.py", '
        f'File "{os.getcwd()}/train.py", File "/elsewhere/lib/site-packages/torch/x.py"'
    )
    expected = 'File "pytest/__init__.py", File "<cell>", File "train.py", File "torch/x.py"'
    assert portable(text) == expected


@pytest.mark.parametrize(
    ("verdict", "recommended", "cuda_required", "status"),
    [
        ("pass", True, False, 0),
        *(
            (verdict, True, False, 1)
            for verdict in ("mismatch", "not_compiled", "error", "timeout")
        ),
        ("inconclusive", True, False, 3),
        ("unsupported", True, False, 3),
        ("mismatch", False, True, 0),
        ("unsupported", False, False, 0),
        ("unsupported", False, True, 3),
    ],
)
def test_exit_status(result, verdict, recommended, cuda_required, status):
    result = replace(result, verdict=verdict, recommended=recommended, device="cuda")
    assert status_of(result, cuda_required=cuda_required) == status


def test_a_failure_outranks_what_could_not_be_judged():
    assert (gravest([0, 3, 1]), gravest([3, 0]), gravest([0])) == (1, 3, 0)
