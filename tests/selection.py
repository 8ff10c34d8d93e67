"""Which tests a run of scripts/test takes, and in which order. It is loaded as a pytest plugin.

The fast tests and every page always run. With `--stop-at`, no slow test is started after that time.
So the slow tests that the change touches come first, and the others follow in an order that depends
on the commit. On a slow machine, each commit therefore leaves out other tests.
"""

import hashlib
import re
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OUT_OF_TIME = "there was no time left for it"


def pytest_addoption(parser):
    parser.addoption("--shard", metavar="I/N", help="Run the Ith of N parts of the suite.")
    parser.addoption("--stop-at", type=float, help="Start no slow test after this Unix time.")


def parse_shard(text):
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise pytest.UsageError(f"--shard must be I/N with I from 1 to N, such as 2/4, not {text}.")
    return int(found[1]), int(found[2])


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    return done.stdout.splitlines() if done.returncode == 0 else []


def changed_files():
    """The files that differ from main. On main itself, those of the last commit."""
    base = git("merge-base", "HEAD", "origin/main")
    is_on_main = base in ([], git("rev-parse", "HEAD"))
    return [Path(name) for name in git("diff", "--name-only", "HEAD~1" if is_on_main else base[0])]


def touches(changed, test_file):
    """Whether the test file is the changed file, names it, or is about its part of the package."""
    text = f"{test_file.stem} {test_file.read_text(encoding='utf-8')}"
    if changed.parts[:2] == ("helpers", "compile_cookbook"):
        part = Path(changed.parts[2]).stem
        return part in test_file.stem or f"compile_cookbook.{part}" in text
    return re.search(rf"\b{re.escape(changed.stem)}\b", text) is not None


def group_of(item):
    """The tests of one group run in their order, in one worker and in one shard."""
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    shares_a_fixture = any(found[-1].scope == "module" for found in definitions.values())
    if item.path.suffix == ".ipynb" or shares_a_fixture:
        return item.path.name
    return digest(item.nodeid) if item.get_closest_marker("slow") else f"fast-{item.path.name}"


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def in_order(items, changed, commit):
    """The groups: pages first, then the fast tests, the touched slow ones, and all the rest."""
    groups = {}
    for item in items:
        groups.setdefault(group_of(item), []).append(item)
    files = {item.path for item in items if item.path.suffix == ".py"}
    touched = {file for file in files if any(touches(path, file) for path in changed)}

    def priority(name):
        first = groups[name][0]
        if first.path.suffix == ".ipynb":
            return 0, name
        if not all(item.get_closest_marker("slow") for item in groups[name]):
            return 1, name
        # The tests of one file stay together, because they use the same idle agents.
        return 2 if first.path in touched else 3, digest(commit + first.path.name)

    return {name: groups[name] for name in sorted(groups, key=priority)}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    rotates = config.getoption("stop_at") is not None and not config.getoption("shard")
    changed, commit = (changed_files(), "".join(git("rev-parse", "HEAD"))) if rotates else ([], "")
    number, shards = parse_shard(config.getoption("shard") or "1/1")
    kept, left = [], []
    for index, (name, group) in enumerate(in_order(items, changed, commit).items()):
        for item in group:
            item.add_marker(pytest.mark.xdist_group(name))
        (kept if index % shards == number - 1 else left).extend(group)
    items[:] = kept
    config.hook.pytest_deselected(items=left)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    stop_at = item.config.getoption("stop_at")
    if stop_at is not None and time.time() > stop_at and item.get_closest_marker("slow"):
        pytest.skip(OUT_OF_TIME)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if left_out := [report.nodeid for report in skipped if OUT_OF_TIME in str(report.longrepr)]:
        terminalreporter.section(f"{len(left_out)} slow tests were left out for lack of time")
        for name in left_out:
            terminalreporter.line(name.rpartition("@")[0] or name)
