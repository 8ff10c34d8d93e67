"""Ctrl-C, a kernel interrupt and a killed kernel leave nothing behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from compile_cookbook.launch.processes import is_alive, wait_until
from leftovers import assert_nothing_left, marked_processes, scratch_directories

pytestmark = pytest.mark.slow

SET_UP = """
import os, pathlib, signal, subprocess, time
import torch
from training import check, tiny

class InACell(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, 4)

def hang(job):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    for pid in (os.getpid(), child.pid):
        pathlib.Path(os.environ["TMPDIR"], f"hung.{pid}").touch()
    time.sleep(1000)

def fail(job):
    raise KeyError("this line is in a cell")
"""


def wait_for_hung(env, count=4):
    def found():
        return list(Path(env["TMPDIR"]).glob("hung.*"))

    assert wait_until(lambda: len(found()) == count, 180)
    return [psutil.Process(int(path.suffix[1:])) for path in found()]


@pytest.fixture
def kernel(marked_env):
    manager, client = start_new_kernel(kernel_name="python3", env=marked_env)
    assert client.execute_interactive(SET_UP, timeout=120)["content"]["status"] == "ok"
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_kernel_interrupt_stops_the_ranks_and_the_next_cell_works(kernel, marked_env):
    manager, client = kernel
    # By default a kernel aborts any request that arrives just after an error, as the next one may.
    client.execute("check(hang)", stop_on_error=False)
    hung = wait_for_hung(marked_env)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
    assert not any(map(is_alive, hung))
    assert scratch_directories(marked_env) == []

    shown = []
    code = (
        "assert check(settings={'model': tiny(InACell)}).verdict == 'pass'\n"
        "assert 'raise KeyError(\"this line is in a cell\")' in check(fail).failures[0].story"
    )
    reply = client.execute_interactive(code, timeout=180, output_hook=shown.append)
    assert reply["content"]["status"] == "ok", reply["content"]
    updates = [m["content"]["data"] for m in shown if m["msg_type"] == "update_display_data"]
    assert any("the recipe: " in update["text/plain"] for update in updates)
    assert updates[-1] == {"text/plain": ""}


def test_a_killed_kernel_leaves_nothing(kernel, marked_env):
    manager, client = kernel
    client.execute("check(hang)")
    wait_for_hung(marked_env)
    os.kill(manager.provisioner.pid, signal.SIGKILL)
    assert_nothing_left(marked_env)


def test_a_kernel_killed_while_its_agent_starts_leaves_nothing(kernel, marked_env):
    manager, client = kernel
    client.execute("check(hang)")
    assert wait_until(psutil.Process(manager.provisioner.pid).children, 60)
    assert scratch_directories(marked_env)
    os.kill(manager.provisioner.pid, signal.SIGKILL)
    assert_nothing_left(marked_env)


HANGING_WORKLOAD = """
import os, pathlib, time
from training import Net, tiny

class Hangs(Net):
    def __init__(self):
        super().__init__()
        if os.environ["WORLD_SIZE"] == "2":
            pathlib.Path(os.environ["TMPDIR"], f"hung.{os.getpid()}").touch()
            time.sleep(1000)

def workload():
    return tiny(Hangs)
"""


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_stopping_the_command_leaves_nothing(signum, status, marked_env, tmp_path):
    (tmp_path / "hanging.py").write_text(HANGING_WORKLOAD)
    command = [Path(sys.executable).with_name("compile-cookbook"), "run", "ddp"]
    command += ["-p", "model", "hanging:workload"]
    process = subprocess.Popen(command, cwd=tmp_path, env=marked_env, start_new_session=True)
    wait_for_hung(marked_env, 2)
    assert len(marked_processes(marked_env)) >= 5  # The command, a kernel, an agent, two ranks.
    os.killpg(process.pid, signum)  # As a terminal does.
    assert process.wait(timeout=60) == status
    assert_nothing_left(marked_env)
    if signum == signal.SIGINT:
        saved = nbformat.read(tmp_path / "cookbook-runs/ddp/ddp.ipynb", as_version=4)
        assert any(cell.get("outputs") for cell in saved.cells)
