"""`compile-cookbook check`, on new interpreters."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from compile_cookbook import Result, UsageError, check_script
from compile_cookbook.cli import check
from compile_cookbook.launch.processes import wait_until
from compile_cookbook.script.request import ScriptRequest
from leftovers import assert_nothing_left, ranks_that_printed
from user_scripts import write

COMMAND = [Path(sys.executable).with_name("compile-cookbook"), "check"]
LOOKS_AROUND = """
    import json, signal, __main__, sibling
    seen = [sys.argv, __name__, __main__.__file__, os.getcwd(), sibling.NAME]
    seen.append(os.getcwd() in sys.path)
    print(json.dumps([*seen, hash("text")]))
    signal.signal(signal.SIGTERM, lambda *_: open("saved on SIGTERM", "w"))
"""
SAVES_ON_THE_WAY_OUT = """
    try:
        loss_of(model).backward()
        optimizer.step()
    except BaseException:
        open("saved while unwinding", "w")
        raise
"""


@pytest.mark.slow
def test_the_script_runs_as_under_torchrun(tmp_path, marked_env):
    (folder := tmp_path / "my code").mkdir()
    (folder / "sibling.py").write_text("NAME = 'beside it'")
    script = write(folder, seed=LOOKS_AROUND, loop=SAVES_ON_THE_WAY_OUT)
    arguments = ["my code/train.py", "--steps", "7", "--help", "--", "a b; $HOME", ""]
    command = [*COMMAND, "--steps", "2", "--json", "new/result.json", "--out", "kept", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=marked_env, capture_output=True, timeout=300)
    assert done.returncode == 0, done
    assert b"train.py: pass" in done.stdout and b"no batches from a DataLoader" in done.stdout
    result = Result.load(tmp_path / "new/result.json")
    assert (result.steps, result.backend, result.compiled_graphs) == (2, "aot_eager", [1, 1])
    assert Result.load(tmp_path / "kept/check.train.py.json") == result
    assert result.checklist[1].text in (tmp_path / "kept/check.train.py.html").read_text()
    logs = (sorted(tmp_path.glob(f"kept/logs/*rank{rank}.log")) for rank in range(2))
    runs = [[log.read_text().splitlines()[0] for log in own] for own in logs]
    assert [len(lines) for lines in runs] == [2, 2] and runs[0][0] == runs[0][1] != runs[1][0]
    expected = [arguments, "__main__", str(script), str(tmp_path), "beside it", False]
    assert json.loads(runs[0][0])[:-1] == expected
    assert list(tmp_path.glob("saved*")) == []
    assert_nothing_left(marked_env)


SLOW_TO_END = "import signal\nsignal.signal(15, signal.SIG_IGN)\nprint('hung'); time.sleep(1000)"


@pytest.mark.slow
@pytest.mark.parametrize(("second", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_second_signal_during_the_clean_up_leaves_nothing(second, status, tmp_path, marked_env):
    script = write(tmp_path, seed=SLOW_TO_END)
    with subprocess.Popen([*COMMAND, script], cwd=tmp_path, env=marked_env) as process:
        assert wait_until(lambda: ranks_that_printed("hung", marked_env) == 2, 120)
        process.send_signal(signal.SIGINT)
        time.sleep(0.15)
        process.send_signal(second)
    assert process.returncode == status
    assert_nothing_left(marked_env)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status"),
    [
        ([], 0),
        (["--strict", "--ignore=never_updated"], 1),
        (["--strict", "--ignore=same_batches"], 0),
    ],
)
def test_a_warning_is_in_the_headline_and_fails_only_if_strict(options, status, root):
    done = CliRunner().invoke(check, [*options, str(root / "tests/cases/tabular_loader.py")])
    assert done.stdout.startswith("tabular_loader.py: pass, with 1 warning\n"), done.output
    assert done.exit_code == status


@pytest.mark.slow
def test_the_function_reports_a_scripts_own_usage_error(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import argparse\nargparse.ArgumentParser().parse_args()\n")
    result = check_script(script, ["--rate", 3], world_size=1)
    assert result.verdict == "error" and "unrecognized arguments: --rate 3" in result.reason


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone.py"], "gone.py cannot be read: No such file"),
        (["."], "is not a file"),
        (["broken.py"], "broken.py, line 2: SyntaxError"),
        (["binary.py"], "null bytes"),
        (["--world-size", "0", "good.py"], "world_size must be a whole number"),
        (["--world-size", "9999", "good.py"], "more than this machine can carry"),
        (["--steps", "x", "good.py"], "steps must be a whole number"),
        (["--timeout", "nan", "good.py"], "timeout must be seconds"),
        (["--json", ".", "good.py"], "is a directory"),
        (["--json", "good.py", "good.py"], "would be overwritten"),
        (["--json", "good.py/result.json", "good.py"], "is a file"),
        (["job.sh"], "is a shell script. Check it with --command bash job.sh"),
        (["-m", "json.gone"], "No module named json.gone"),
        (["--command", "torchrun good.py"], "without quotes"),
        (["--command", "good.py"], "Use --command python good.py"),
        (["--command", "sbatch", "job.sh"], "would queue real jobs"),
        (["--command", "-m", "good"], "not both"),
        (["--device", "tpu", "good.py"], "device can only be cpu"),
        (["--junit", ".", "good.py"], "--junit must be a file"),
        (["--out", "good.py", "good.py"], "--out must be a directory"),
    ],
)
def test_a_mistake_is_refused_before_launch(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.py").write_text("open('ran', 'w')\n")
    Path("broken.py").write_text("open('ran', 'w')\ndef f(:\n")
    Path("job.sh").write_text("touch ran\n")
    Path("binary.py").write_bytes(b"\0")
    done = CliRunner().invoke(check, arguments)
    assert done.exit_code == 2 and cause in done.output, done.output
    assert not Path("ran").exists()


def test_ordinary_ways_to_save_a_script_are_no_mistake(tmp_path):
    script = tmp_path / "train.py"
    for source in (b"\xef\xbb\xbfx = 1\r\ny = 2", b"# coding: latin-1\nx = '\xe9'\n"):
        script.write_bytes(source)
        assert ScriptRequest.of(script, []).path == script
    with pytest.raises(UsageError, match="must be a list"):
        check_script(script, "--rate 3")


@pytest.mark.slow
def test_a_check_that_is_cut_off_leaves_its_logs(tmp_path, marked_env):
    script = write(tmp_path, seed="print('still loading'); time.sleep(1000)")
    command = [*COMMAND, "--out", "report", script]

    def logs():
        return [log.read_text() for log in tmp_path.glob("report/logs/*without-compile-rank*")]

    with subprocess.Popen(command, cwd=tmp_path, env=marked_env, stderr=subprocess.PIPE) as process:
        arrived = wait_until(lambda: logs() == ["still loading\n"] * 2, 120)
        process.kill()
        assert arrived and process.stderr.read().startswith(b"train.py: run 1, without compile")
    assert_nothing_left(marked_env)


@pytest.mark.slow
@pytest.mark.parametrize("name", [b"odd_text.py", b"caf\xe9.py"])
def test_odd_text_stays_text(name, root, tmp_path, marked_env):
    """Dynamo itself fails on the second name, so that report has another error."""
    script = os.fsdecode(name)
    shutil.copy(root / "tests/cases/safety/odd_text.py", tmp_path / script)
    options = ["--world-size=1", "--out=kept", "--junit=junit.xml"]
    command = [*COMMAND, *options, script, "--raise", os.fsdecode(b"\xff\x1b[2J")]
    done = subprocess.run(command, cwd=tmp_path, env=marked_env, capture_output=True, timeout=300)
    shown = done.stdout.decode() + done.stderr.decode()
    assert done.returncode == 1 and "\x1b" not in shown and "\0" not in shown, shown
    assert (
        r"\x1b[2J" if name.isascii() else r"caf\udce9.py"
    ) in shown and r"caf\udce9.log" in shown
    ((json_file,), (page,)) = (tmp_path.glob(f"kept/*.{suffix}") for suffix in ("json", "html"))
    assert repr(Result.load(json_file)).split() == done.stdout.decode().split()
    assert "<script>" not in page.read_text() and "<img" not in page.read_text()
    assert ElementTree.parse(tmp_path / "junit.xml").getroot()[0][0].find("failure") is not None
    assert any(tmp_path.glob(os.fsdecode(b"kept/*.files/caf\xe9.log")))
