"""What a GPU box does differently, as far as variables, commands and arithmetic show it here."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from compile_cookbook import Cookbook, Result, UsageError
from compile_cookbook.commands.status import Status, status_of_notebook
from compile_cookbook.core.settings import Settings
from compile_cookbook.core.store import Store
from compile_cookbook.launch import cuda
from compile_cookbook.launch.environment import first_gpus, for_ranks
from compile_cookbook.launch.machine import Machine
from pages import first_check, source_of
from training import tiny, train

GIB = 2**30
BOX = Machine(16, 128 * GIB, gpus=1, has_nccl=True, cpp_compiler="g++", gpu_memory=80 * GIB)
SLURM = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "x", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
POD = {"RANK": "0", "WORLD_SIZE": "1", "NODE_RANK": "3", "MASTER_PORT": "1", "PET_NNODES": "4"}
MPI = {"OMPI_COMM_WORLD_SIZE": "1", "PMI_RANK": "0", "MV2_COMM_WORLD_RANK": "0"}


def test_ranks_do_not_inherit_the_outer_job(monkeypatch):
    kept = {"NCCL_DEBUG": "INFO", "PMIX_MCA_gds": "hash", "CUDA_VISIBLE_DEVICES": "4,5"}
    for name, value in (SLURM | POD | MPI | kept).items():
        monkeypatch.setenv(name, value)
    environment = for_ranks(use_gpus=True, remote=False)
    assert not environment.keys() & (SLURM | POD | MPI).keys()
    assert kept.items() <= environment.items()


@pytest.mark.slow
def test_fabric_starts_every_rank_in_a_schedulers_shell(tmp_path, monkeypatch):
    for name, value in (SLURM | POD | MPI).items():
        monkeypatch.setenv(name, value)
    result = first_check("fabric", tmp_path, model="training:tiny")
    assert (result.verdict, [r.group_size for r in result.ranks]) == ("pass", [2, 2]), repr(result)


@pytest.mark.parametrize(("visible", "expected"), [(None, "0,1"), ("4, 5,6", "4,5")])
def test_a_framework_sees_only_the_gpus_of_its_ranks(visible, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert first_gpus(2) == expected


ASK_DEEPSPEED = """
import os, sys
from deepspeed.launcher import runner
asked = runner.parse_args(sys.argv[1:])
print(dict(runner.parse_inclusion_exclusion({"localhost": 8}, asked.include, asked.exclude)))
"""


@pytest.mark.slow
def test_deepspeed_trains_on_the_gpus_that_are_visible(monkeypatch):
    """The page's `start` builds the command, and DeepSpeed's own parser reads it."""
    built = []
    page = {"subprocess": SimpleNamespace(run=lambda command, **_: built.append(command))}
    exec("import os\nfrom pathlib import Path\n" + source_of("deepspeed", "start"), page)
    for visible in ("4,5", "GPU-1a,GPU-2b"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        page["start"](SimpleNamespace(world_size=2, port=1, script="train.py"))
    assert [command[0] for command in built] == ["deepspeed", "torchrun"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = subprocess.check_output([sys.executable, "-c", ASK_DEEPSPEED, *built[0][1:]])
    assert printed.decode().splitlines()[-1] == "{'localhost': [4, 5]}"


def test_a_page_that_fell_back_to_the_cpu_keeps_its_one_rank_check_there(monkeypatch):
    one_gpu = replace(Machine.detect(), gpus=1, has_nccl=True)
    monkeypatch.setattr(Machine, "detect", lambda: one_gpu)
    book = Cookbook(backend="eager", steps=1, model=tiny())
    assert book.check("alone", train, world_size=1).device == book.placed.device == "cpu"


def test_a_driver_that_cannot_start_cuda_is_named():
    if torch.cuda.is_available():
        pytest.skip("CUDA starts on this machine")
    problem = cuda.probe().problem
    assert "Error" in problem
    broken = replace(BOX, gpus=0, cuda_problem=problem)
    assert broken.place(Settings(world_size=1)).device == "cpu"
    with pytest.raises(UsageError, match=r"CUDA does not start here.*(driver 580|without CUDA)"):
        broken.place(Settings(world_size=1, device="cuda"))


@pytest.mark.parametrize(
    ("device", "status"), [("cpu", Status.PASSED), ("cuda", Status.NOT_JUDGED)]
)
def test_an_unsupported_check_fails_a_gpu_run_only_if_it_was_for_a_gpu(device, status, root):
    passed = Result.load(root / "tests/data/released/0d71c73/results/script.json")
    skipped = replace(passed, verdict="unsupported", recommended=False, device=device)
    assert status_of_notebook([passed, skipped], None, cuda_required=True) == (status, "")


def test_recording_ignores_the_default_device(tmp_path):
    tensor = torch.arange(6.0).reshape(2, 3).t()
    with torch.device("meta"):
        loaded = Store(tmp_path, "run").put_tensor(tensor).load()
    assert torch.equal(loaded, tensor)


def test_a_reference_that_is_too_large_for_the_gpu_moves_or_is_refused_before_any_run():
    on_gpu = Settings(device="cuda")
    assert BOX.reference_device(on_gpu, 1_040_000_000, moments=2) == "cuda"
    assert BOX.reference_device(on_gpu, 2_000_000_000, moments=2) == "cpu"
    with pytest.raises(UsageError, match="7,000M parameters needs about"):
        BOX.reference_device(on_gpu, 7_000_000_000, moments=2)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["fsdp2", "tensor_parallel", "checkpoints"])
def test_no_dtensor_is_gathered_which_gloo_cannot_do_on_cuda(page, tmp_path):
    start = "    dist.init_process_group("
    refuse = f"    torch.distributed.tensor.DTensor.full_tensor = None\n{start}"
    result = first_check(page, tmp_path, [(start, refuse)])
    assert result.verdict == "pass", repr(result)
