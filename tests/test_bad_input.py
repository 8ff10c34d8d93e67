"""Bad requests fail before any rank starts, with the cause and the valid values."""

import os
from dataclasses import replace

import pytest
import torch

from compile_cookbook import Cookbook, UsageError, Workload
from compile_cookbook.core.settings import Settings
from compile_cookbook.launch.machine import Machine
from compile_cookbook.recipe.parameters import read_parameters
from training import Net, check, points, tiny

GIB = 2**30
LAPTOP = Machine(cores=4, free_memory=8 * GIB, gpus=0, has_nccl=True, cpp_compiler="g++")
TWO_GPUS = replace(LAPTOP, gpus=2)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("world_sise", 2, "Did you mean world_size.*Valid values: world_size, tp_size, backend"),
        ("world_size", 0, "1 or more"),
        ("world_size", -1, "1 or more"),
        ("world_size", 1.5, "whole number"),
        ("world_size", True, "whole number"),
        ("world_size", 100_000, "more than this machine can carry.*Valid values: 1 to"),
        ("backend", "indutcor", "Valid values: inductor, aot_eager, eager"),
        ("backend", "nccl", "Set dist_backend"),
        ("dist_backend", "mpi", "auto, nccl, gloo"),
        ("device", "gpu", "auto, cuda, cpu"),
        ("optimize_ddp", "maybe", "true, false, .*python_reducer"),
        ("mode", "fast", "reduce-overhead"),
        ("precision", "fp16", "fp32, bf16"),
        ("steps", "0", "1 or more"),
        ("batch_size", "many", "whole number"),
        ("timeout", "nan", "seconds"),
        (
            "model",
            "huge",
            "small, llama, bert, t5, t5_large, gpt2_large, vit, resnet50, module:function",
        ),
        ("model", "no_such_module:f", "No module named 'no_such_module'"),
        ("model", "training:absent", "no attribute 'absent'"),
        ("model", "training:Net", "returned a Net"),
        ("model", Net(), "Workload"),
        ("results_dir", f"{__file__}/results", "is a file"),
    ],
)
def test_bad_parameters(name, value, words):
    with pytest.raises(UsageError, match=words):
        Cookbook(**{name: value})


@pytest.mark.parametrize("text", ["false", "False", "0", "off", "OFF", 0, False])
def test_ways_to_say_off(text):
    assert Settings().updated({"optimize_ddp": text}).optimize_ddp is False


def test_text_becomes_values():
    text = {"optimize_ddp": "on", "world_size": "4", "batch_size": "None", "timeout": "1.5"}
    assert Settings(optimize_ddp=False).updated(text) == Settings(world_size=4, timeout=1.5)
    assert Settings().updated({"optimize_ddp": "python_reducer"}).optimize_ddp == "python_reducer"


@pytest.mark.parametrize(
    ("machine", "asked", "expected"),
    [
        (LAPTOP, {}, ("cpu", "gloo")),
        (TWO_GPUS, {}, ("cuda", "nccl")),
        (TWO_GPUS, {"world_size": 4}, ("cpu", "gloo")),
        (TWO_GPUS, {"device": "cpu"}, ("cpu", "gloo")),
        (TWO_GPUS, {"world_size": 4, "device": "cuda", "dist_backend": "gloo"}, ("cuda", "gloo")),
        (replace(TWO_GPUS, has_nccl=False), {}, ("cuda", "gloo")),
    ],
)
def test_placement(machine, asked, expected):
    placed = machine.place(Settings(**asked))
    assert (placed.device, placed.dist_backend) == expected


@pytest.mark.parametrize(
    ("machine", "asked", "words"),
    [
        (LAPTOP, {"device": "cuda"}, "has 0. Use device=cpu"),
        (TWO_GPUS, {"device": "cuda", "world_size": 4}, "world_size up to 2"),
        (LAPTOP, {"dist_backend": "nccl"}, "Use gloo or auto"),
        (TWO_GPUS, {"dist_backend": "nccl", "world_size": 4}, "a GPU for each of 4"),
        (replace(LAPTOP, free_memory=2 * GIB), {"world_size": 4}, "1 to 3"),
    ],
)
def test_what_a_machine_refuses(machine, asked, words):
    with pytest.raises(UsageError, match=words):
        machine.place(Settings(**asked))


def test_a_model_too_large_for_memory_or_disk():
    with pytest.raises(UsageError, match="enough for 1 ranks"):
        LAPTOP.require_room(Settings(device="cpu"), GIB)
    with pytest.raises(UsageError, match="TMPDIR"):
        LAPTOP.require_room(Settings(device="cuda", steps=10**9), GIB)


def test_inductor_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match=r"C\+\+ compiler, and no-such-compiler.*aot_eager"):
        Cookbook()
    assert Cookbook(backend="aot_eager").settings.backend == "aot_eager"


def test_a_name_that_papermill_injects_must_be_a_parameter():
    cells = ["", "world_size = 2\nsteps = 5", "# Parameters\nsteps = 3\n", "%time book = 1"]
    assert read_parameters({"In": cells, "steps": 3, "other": 1}) == {"steps": 3}
    with pytest.raises(UsageError, match=r"'step'.*Valid values: world_size, steps"):
        read_parameters({"In": [*cells[:2], "# Parameters\nstep = 3\n"]})


def test_a_model_instance_is_not_a_builder():
    with pytest.raises(UsageError, match="not an instance"):
        Workload(Net(), points, torch.sum)


def unseeded(index, size):
    torch.manual_seed(int.from_bytes(os.urandom(4)))
    return points(index, size)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": lambda: "net"}, "not an nn.Module"),
        ({"model": torch.nn.GELU}, "no parameter"),
        ({"model": lambda: unseeded(0, 1) and Net()}, "other weights each time"),
        ({"batch": unseeded}, "other data each time"),
        ({"batch": lambda index, size: torch.ones(size, 16)}, "a pair"),
        ({"batch": lambda index, size: (torch.ones(size, 3), None)}, "cannot be multiplied"),
        ({"loss": lambda outputs, targets: outputs}, "one number"),
    ],
)
def test_a_broken_workload_is_not_blamed_on_the_recipe(change, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        check(lambda job: (tmp_path / "ran").touch(), settings={"model": replace(tiny(), **change)})
    assert not (tmp_path / "ran").exists()
