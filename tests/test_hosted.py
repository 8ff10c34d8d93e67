"""Ranks that a framework's own launcher starts: their failures, their sockets, their remains."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from compile_cookbook import CheckFailed, Cookbook, Result, UsageError
from compile_cookbook.core import stacks
from compile_cookbook.core.formats.results import LAUNCHER_RANK
from compile_cookbook.core.settings import Settings
from compile_cookbook.launch.agent_pool import stop_idle_agents
from compile_cookbook.launch.client import Launcher
from compile_cookbook.launch.frameworks import nodes
from compile_cookbook.launch.frameworks.mirror import Mirror
from compile_cookbook.launch.in_rank.worker import own_rank
from leftovers import MARK, assert_nothing_left, marked_processes
from training import check, tiny, train

slow = pytest.mark.slow


def with_torchrun(launch):
    command = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([*command, launch.script], check=True)


def with_accelerate(launch):
    from accelerate import notebook_launcher

    notebook_launcher(launch.worker, num_processes=2, use_port=str(launch.port))


def as_a_script(launch):
    subprocess.run([sys.executable, launch.script], check=True)


def with_deepspeed(launch):
    command = ["deepspeed", "--num_gpus=2", f"--master_port={launch.port}", launch.script]
    subprocess.run(command, env=os.environ | {"LOCAL_SIZE": "2"}, check=True)


def with_ray(launch):
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init("local", num_cpus=2, include_dashboard=False)
    with launch.through_ray() as worker:
        storage = RunConfig(storage_path=str(launch.scratch))
        TorchTrainer(worker, scaling_config=ScalingConfig(num_workers=2), run_config=storage).fit()


def rank_one_raises(scratch):
    if own_rank() == 1:
        raise ValueError("planted on rank 1")
    time.sleep(300)


def under_fabric(scratch):
    from lightning.fabric import Fabric

    Fabric(accelerator="cpu", devices=2).launch()
    rank_one_raises(scratch)


def rank_one_is_killed(scratch):
    if own_rank() == 1:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(300)


def waiting_for_ever(scratch):
    time.sleep(300)


@pytest.fixture(scope="module")
def marked(module_marked_env):
    """One mark for the whole file, so that its launches can share an agent."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(MARK, module_marked_env[MARK])
        yield module_marked_env
    stop_idle_agents()
    assert_nothing_left(module_marked_env)


@pytest.fixture
def hosted(marked):
    """Launch, and afterwards require that no process is left but idle agents."""

    def launch(start, function, timeout=200):
        with Launcher(preload=["accelerate"]) as launcher:
            options = {"timeout": timeout, "threads": 1, "on_status": lambda text: None}
            outcome = launcher.run_hosted(start, function, Settings(device="cpu"), **options)
        left = {
            (process.ppid(), "launch.agent" in process.cmdline()[2])
            for process in marked_processes(marked)
        }
        assert left == {(os.getpid(), True)}
        return outcome

    return launch


@slow
@pytest.mark.parametrize(
    ("start", "function"),
    [
        (with_torchrun, rank_one_raises),
        (with_accelerate, rank_one_raises),
        (as_a_script, under_fabric),
        (with_deepspeed, rank_one_raises),
        (with_ray, rank_one_raises),
    ],
)
def test_a_workers_error_is_its_own(start, function, hosted):
    first = hosted(start, function).failures[0]
    assert (first.rank, first.summary) == (1, "ValueError: planted on rank 1")
    assert "rank_one_raises" in first.story


@slow
def test_a_killed_worker_is_told_from_the_one_that_was_stopped(hosted):
    (failure,) = hosted(with_accelerate, rank_one_is_killed).failures
    assert (failure.rank, "SIGKILL" in failure.story) == (1, True), failure


@slow
def test_a_hang_ends_with_each_workers_stack(hosted):
    outcome = hosted(with_accelerate, waiting_for_ever, timeout=20)
    assert outcome.timed_out
    assert [(f.rank, "waiting_for_ever" in f.story) for f in outcome.failures] == [
        (0, True),
        (1, True),
    ]


@slow
def test_a_launcher_that_fails_or_starts_too_few(hosted):
    (failure,) = hosted(lambda launch: 1 / 0, waiting_for_ever).failures
    assert (failure.rank, failure.summary[:17]) == (LAUNCHER_RANK, "ZeroDivisionError")
    (failure,) = hosted(lambda launch: launch.worker(), lambda scratch: None).failures
    assert (failure.rank, failure.summary) == (1, "was never started by the launcher")


needs_namespaces = pytest.mark.skipif(bool(nodes.obstacle()), reason="no network namespaces here")


@slow
@needs_namespaces
def test_a_local_launch_has_no_interface_but_loopback(hosted):
    outcome = hosted(with_accelerate, lambda scratch: list(psutil.net_if_addrs()))
    assert ([set(names) - {"sit0", "tunl0"} for names in outcome.values], outcome.exposed) == (
        [{"lo"}] * 2,
        False,
    )


@needs_namespaces
def test_two_nodes_share_no_folder_and_their_files_come_back(tmp_path):
    folder = tmp_path / "a b; $x"
    folder.mkdir()
    (folder / "given").write_text("to both")
    note = 'cp "$0/given" "$0/from$1"; sleep 1; ls "$0" >"$0/.seen"; mv "$0/.seen" "$0/seen$1"'
    nodes.run([["sh", "-c", note, folder, node] for node in range(2)], folder, tmp_path)
    for node in range(2):
        assert (folder / f"from{node}").read_text() == "to both"
        assert (folder / f"seen{node}").read_text().split() == [f"from{node}", "given"]


@needs_namespaces
def test_a_node_that_fails_ends_the_wait(tmp_path):
    (tmp_path / "disk").mkdir()
    with pytest.raises(RuntimeError, match="one of the two nodes failed"):
        nodes.run([["true"], ["false"]], tmp_path / "disk", tmp_path)


@slow
@needs_namespaces
def test_ray_on_a_head_and_a_worker_node_finds_a_missing_wrapper(tmp_path, hosted):
    folder = tmp_path / "disk"
    folder.mkdir()
    program = [sys.executable, Path(__file__).with_name("ray_cluster.py")]
    commands = [[*program, role, folder] for role in ("head", "worker")]
    with Launcher(preload=["accelerate"]) as launcher:  # Its agent ends the cluster's processes.
        outcome = launcher.run(partial(nodes.run, commands, folder, tmp_path), 1, timeout=600)
    assert not outcome.failures, outcome.logs[0]
    (result,) = map(Result.load, folder.glob("*.json"))
    assert (result.verdict, result.without_compile_too) == ("mismatch", True), repr(result)
    assert "replicas differ" in result.reason
    assert result.compiled_graphs == [1, 1]


def test_a_mirror_refuses_a_name_that_leaves_its_folder(tmp_path):
    with pytest.raises(ValueError, match="outside"):
        Mirror(tmp_path / "root").receive("../escaped", b"")


@pytest.mark.parametrize("address", ["localhost", "host:99999", "http://host:1", "a b:1"])
def test_a_malformed_ray_address(address):
    with pytest.raises(UsageError, match="HOST:PORT"):
        Cookbook("ray_train", ray_address=address)


def test_a_ray_address_where_nothing_listens():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="Nothing answers"):
            Cookbook("ray_train", ray_address=f"127.0.0.1:{reserved.getsockname()[1]}")


@pytest.mark.skipif(not stacks.framework_of("xla").absence(), reason="torch-xla is installed")
def test_a_missing_framework_is_unsupported_and_says_how_to_get_it(tmp_path):
    with pytest.raises(CheckFailed, match=r"(?s)unsupported.*scripts/xla run"):
        Cookbook.from_notebook("xla", {"results_dir": tmp_path})
    assert [Result.load(path).verdict for path in tmp_path.glob("*.json")] == ["unsupported"]


def test_a_check_that_needs_a_gpu_is_unsupported_on_a_cpu():
    result = check(settings={"needs_gpu": "It refuses a CPU."})
    assert (result.verdict, result.reason[:17], result.ranks) == (
        "unsupported",
        "It refuses a CPU.",
        [],
    )


@slow
def test_a_checkpoint_must_have_the_plain_keys_and_the_trained_weights():
    def saving(job, pick):
        kept = {}
        train(job, after_step=lambda plain, job, step: kept.update(plain=plain))
        job.record_checkpoint(pick(kept["plain"], job))

    picks = {
        "loads into": lambda plain, job: plain.state_dict(),
        "6 of 6 keys are missing": lambda plain, job: plain.state_dict(prefix="module."),
        "is not the trained weight": lambda plain, job: job.model().state_dict(),
    }
    for words, pick in picks.items():
        result = check(saving, pick=pick, settings={"model": tiny(), "steps": 1})
        assert words in result.ranks[0].checkpoint
        assert result.checkpoint_loads == (words == "loads into")
