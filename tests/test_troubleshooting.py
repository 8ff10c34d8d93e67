"""The troubleshooting page's index, fixes and snippets. test_script_cases.py runs its faults."""

import re
import signal
import subprocess
import sys

import markdown
import pytest
import torch
from bs4 import BeautifulSoup
from torch import nn

import reproductions

PAGE = (reproductions.ROOT / "docs/troubleshooting.md").read_text()


def snippet_with(words):
    (found,) = (one for one in re.findall(r"(?ms)^```python\n(.*?)^```", PAGE) if words in one)
    return found


def test_the_index_links_to_every_entry_in_order():
    html = markdown.markdown(PAGE, extensions=["attr_list", "fenced_code", "toc"])
    entries = [heading["id"] for heading in BeautifulSoup(html, "html.parser").select("h3")]
    index = PAGE.split("\n## ")[1]
    assert re.findall(r"(?m)^- \[.*\]\(#(.*)\)$", index) == entries


def test_the_page_shows_every_script():
    scripts = [*reproductions.names(), *reproductions.measurements()]
    assert sorted(re.findall(r"<!-- table: (\w+) -->", PAGE)) == sorted(scripts)


@pytest.mark.parametrize("name", reproductions.names())
def test_a_fix_applies_to_its_script(name):
    faulty = reproductions.source(name)
    fixed = reproductions.apply_diff(faulty, reproductions.fix(name))
    assert fixed != faulty
    compile(fixed, name, "exec")


def test_a_diff_replaces_whole_lines():
    assert reproductions.apply_diff("a\nba\nc\n", "-a\n+d\n") == "d\nba\nc\n"
    assert reproductions.apply_diff("a\nb\n", " b\n+c\n") == "a\nb\nc\n"


@pytest.mark.parametrize("diff", ["-c\n+d\n", "-a\n+d\n", "+d\n", "b\n+d\n"])
def test_a_diff_that_does_not_say_where_it_goes_is_refused(diff):
    with pytest.raises(ValueError, match="a fix"):
        reproductions.apply_diff("a\nb\na\n", diff)


@pytest.mark.parametrize("whole", [True, False])
def test_the_snippet_loads_a_checkpoint_of_a_compiled_model(whole, tmp_path):
    trained, model = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    compiled = torch.compile(trained) if whole else nn.Sequential(torch.compile(trained[0]))
    torch.save(compiled.state_dict(), path := tmp_path / "weights.pt")
    exec(snippet_with("torch.load"), {"model": model, "path": path})
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


def test_the_snippet_prints_the_stack_of_a_waiting_process_and_lets_it_go_on():
    wait = "def wait():\n    print('waiting', flush=True)\n    input()\nwait()\n"
    command = [sys.executable, "-c", snippet_with("faulthandler") + wait]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as rank:
        assert rank.stdout.readline().endswith(f"PID {rank.pid}\n")
        assert rank.stdout.readline() == "waiting\n"
        rank.send_signal(signal.SIGUSR1)
        _, stack = rank.communicate("\n", timeout=30)
    assert "in wait" in stack and rank.returncode == 0


def numbers_printed_by(name):
    lines = reproductions.measure(name).splitlines()
    return [[float(one) for one in re.findall(r"\d+\.[\de+-]+", line)] for line in lines]


@pytest.mark.slow
def test_compiled_dropout_draws_eagers_masks_only_with_fallback_random():
    (eager,), _, (compiled,), (fallback,) = numbers_printed_by("dropout_masks")
    assert abs(compiled - eager) > 1e-4 and fallback == pytest.approx(eager, abs=1e-5)


@pytest.mark.slow
def test_rounding_is_as_small_as_the_page_says():
    _, _, float32, _, bf16 = numbers_printed_by("rounding")
    assert max(float32) < 1e-5 < max(bf16) < 5e-2
