"""The launcher, and ranks that raise, die or hang."""

import ctypes
import ipaddress
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from compile_cookbook import UsageError
from compile_cookbook.launch.processes import is_alive
from recorded import recipe_launcher
from training import check


def launch(function, world_size=2, timeout=120, **options):
    with recipe_launcher(**options) as launcher:
        return launcher.run(function, world_size, timeout=timeout)


def values(function, world_size=2, **options):
    outcome = launch(function, world_size, **options)
    assert outcome.failures == []
    return outcome.values


def sum_of_ranks():
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return int(total), os.getpid()


def test_every_launch_has_new_processes_and_a_working_group():
    first, second = values(sum_of_ranks, 3), values(sum_of_ranks, 3)
    assert [total for total, _ in first + second] == [6] * 6
    assert len({pid for _, pid in first + second}) == 6
    assert not any(psutil.pid_exists(pid) for _, pid in first + second)


@pytest.mark.slow
def test_new_interpreters_as_for_cuda():
    def describe():
        return sum_of_ranks()[0], "torch._inductor.compile_fx" in sys.modules

    assert values(describe, new_interpreters=True) == [(3, False)] * 2
    outcome = launch(lambda: os._exit(7), 1, new_interpreters=True)
    assert "status 7" in outcome.failures[0].summary


def test_the_agent_is_safe_to_fork_and_state_does_not_carry_over():
    def poke():
        before = torch._dynamo.config.optimize_ddp, torch.backends.cudnn.benchmark
        torch._dynamo.config.optimize_ddp, torch.backends.cudnn.benchmark = False, True
        return before, psutil.Process().parent().num_threads(), os.environ["CUDA_VISIBLE_DEVICES"]

    assert values(poke, 1) == values(poke, 1) == [((True, False), 1, "")]


def test_each_rank_is_reseeded():
    def draw():
        return random.random(), np.random.random(), torch.rand(1, dtype=torch.float64).item()

    drawn = values(draw) + values(draw)
    assert len({number for numbers in drawn for number in numbers}) == 12


def test_ranks_follow_the_working_directory_and_its_modules(tmp_path, monkeypatch):
    (tmp_path / "just_written.py").write_text("ANSWER = 42")
    monkeypatch.chdir(tmp_path)
    found = values(lambda: (os.getcwd(), __import__("just_written").ANSWER), 1)
    assert found == [(str(tmp_path), 42)]


def test_every_socket_is_on_loopback():
    caller = os.getpid()

    def addresses():
        sum_of_ranks()
        processes = [psutil.Process(), psutil.Process().parent(), psutil.Process(caller)]
        found = [c.laddr.ip for process in processes for c in process.net_connections("inet")]
        dist.barrier()
        return found

    for found in values(addresses):
        assert len(found) > 2
        parsed = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in found]
        assert all(address.is_loopback for address in parsed), found


@pytest.mark.slow
def test_two_checks_at_once_share_a_results_directory(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        settings = [{"results_dir": tmp_path, "seed": seed} for seed in (1, 2)]
        results = list(pool.map(lambda one: check(settings=one), settings))
    assert [result.verdict for result in results] == ["pass", "pass"]
    assert results[0].ranks[0].losses != results[1].ranks[0].losses
    assert {path.name for path in tmp_path.glob("*.json")} == {
        "tests.case.json",
        "tests.case-2.json",
    }


def on_rank_1(action):
    def tamper(model, job, step):
        if (job.rank, step) == (1, 2):
            action()

    return tamper


def test_a_rank_that_raises_tells_its_own_story():
    def corrupt_shard():
        try:
            raise ValueError("shard 7 is corrupt")
        finally:
            dist.destroy_process_group()

    result = check(before_step=on_rank_1(corrupt_shard))
    assert (result.verdict, result.without_compile_too) == ("error", True)
    assert "rank 1 raised ValueError: shard 7 is corrupt" in result.reason
    assert "in corrupt_shard" in result.failures[0].story
    assert sys.prefix not in result.to_json()


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        (lambda: ctypes.string_at(0), "rank 1 was killed by Segmentation fault"),
        (lambda: os._exit(3), "rank 1 exited with status 3"),
        (lambda: os._exit(0), "rank 1 exited with status 0"),
        (lambda: sys.exit(0), "rank 1 raised SystemExit"),
    ],
    ids=["SIGKILL", "segfault", "exit 3", "exit 0", "sys.exit"],
)
@pytest.mark.slow
def test_a_rank_that_dies_is_named_before_the_peers_that_it_takes_down(action, words):
    def die():
        print("last words", flush=True)
        action()

    result = check(before_step=on_rank_1(die))
    assert result.verdict == "error"
    assert words in result.reason
    assert "last words" in result.logs["subject-rank1"]


@pytest.mark.slow
def test_a_hang_ends_with_every_ranks_stack():
    def wait_for_ever():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(1000)

    result = check(before_step=on_rank_1(wait_for_ever), settings={"timeout": 10})
    assert result.verdict == "timeout"
    stacks = {failure.rank: failure.story for failure in result.failures}
    assert "wait_for_ever" in stacks[1]
    assert "training.py" in stacks[0] and "wait_for_ever" not in stacks[0]
    assert "wait_for_ever" in repr(result) and "wait_for_ever" in result._repr_html_()


def test_a_daemon_that_a_rank_starts_is_removed():
    def start_daemon():
        script = "sleep 1000 >/dev/null & echo $!"
        return int(subprocess.check_output(["sh", "-c", script], start_new_session=True))

    (pid,) = values(start_daemon, 1)
    assert not psutil.pid_exists(pid)


@pytest.mark.slow
def test_a_killed_agent_is_an_error_and_takes_its_ranks_along(tmp_path):
    def kill_agent():
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(1000)

    with pytest.raises(RuntimeError, match="stopped working"):
        launch(kill_agent, 1)
    pid = int((tmp_path / "pid").read_text())
    assert values(lambda: 1) == [1, 1]
    assert not (psutil.pid_exists(pid) and is_alive(psutil.Process(pid)))


def test_logs_are_kept_and_not_printed(capfd):
    outcome = launch(lambda: print("noise\n" * 1000, file=sys.stderr))
    assert [log.count("noise") for log in outcome.logs] == [1000, 1000]
    assert capfd.readouterr() == ("", "")


def test_a_function_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"cannot be pickled .*lock"):
        launch(lambda: lock.locked())
