"""The command and plain papermill, as users start them."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from compile_cookbook import cli
from leftovers import assert_nothing_left

BIN = Path(sys.executable).parent
TINY = ["-p", "model", "training:tiny", "-p", "backend", "eager", "-p", "steps", "2"]


def call(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    return done.returncode, done.stdout + done.stderr


def cookbook(*arguments, **options):
    return call(BIN / "compile-cookbook", *arguments, **options)


def results(directory):
    loaded = (json.loads(path.read_text()) for path in directory.glob("*.json"))
    return {result["name"]: result for result in loaded}


def test_list(tmp_path):
    env = {**os.environ, "COLUMNS": "250", "CXX": "no-such-compiler"}
    status, output = cookbook("list", cwd=tmp_path, env=env)
    assert status == 0
    for name in ("ddp", "ddp_optimizer", "training_loop"):
        (line,) = (line for line in output.splitlines() if line.split()[0] == name)
        assert "does not run: backend=inductor needs a C++ compiler" in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["dpp"], "Valid values: ddp, ddp_optimizer"),
        (["ddp", "[bold]x"], "Unknown recipe '[bold]x'"),
        (["ddp", "-p", "worldsize", "2"], "Did you mean world_size?"),
        (["ddp", "-p", "world_size", "0"], "1 or more"),
        (["ddp", "-p", "world_size", "-1"], "1 or more"),
        (["ddp", "-p", "backend", "nccl"], "dist_backend"),
        (["ddp", "-p", "device", "cuda"], "needs a GPU"),
        (["fsdp_tp", "-p", "world_size", "3"], "World sizes that fit: 2, 4, 6, 8"),
        (["ddp_tp", "-p", "world_size", "6", "-p", "tp_size", "3"], "tp_size that fit: 1, 2, 4"),
        (["ddp", "-p", "tp_size", "2"], "Unknown parameter of ddp: 'tp_size'"),
        (["ddp", "--only", "per_blok"], "Did you mean per_block?"),
        (["ddp", "-p", "steps"], "requires 2 arguments"),
        (["ddp", "--out", __file__], "is a file"),
    ],
)
def test_wrong_usage_is_status_2_and_starts_nothing(arguments, words, tmp_path, monkeypatch):
    if "cuda" in arguments and torch.cuda.device_count() > 1:
        pytest.skip("this machine has the GPUs")
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(cli.run, arguments)
    assert (done.exit_code, words in done.output) == (2, True), done.output
    assert list(tmp_path.iterdir()) == []


WORKLOADS = """
from dataclasses import replace
import torch
from training import Net, tiny

class WrongWhenCompiled(Net):
    def forward(self, x):
        return super().forward(x) * (2 if torch.compiler.is_compiling() else 1)

def wrong():
    return tiny(WrongWhenCompiled)

def flat():
    return replace(tiny(), loss=lambda outputs, targets: outputs.sum() * 0)
"""


@pytest.mark.slow
def test_two_commands_at_once_each_get_their_own_status_and_folder(tmp_path, marked_env):
    (tmp_path / "mine.py").write_text(WORKLOADS)
    out = tmp_path / "odd {name} $(here)"
    command = [BIN / "compile-cookbook", "run", "ddp", *TINY, "--out", out]
    command += ["-p", "results_dir", "kept"]
    running = [
        subprocess.Popen([*command, "-p", "model", f"mine:{name}"], cwd=tmp_path, env=marked_env)
        for name in ("wrong", "flat")
    ]
    assert [process.wait(timeout=300) for process in running] == [1, 3]
    folders = [out / "ddp", out / "ddp-2"]
    verdicts = {results(folder)["compile_in_place"]["verdict"] for folder in folders}
    assert verdicts == {"mismatch", "inconclusive"}
    assert all((folder / "ddp.ipynb").exists() for folder in folders)
    assert len(list((tmp_path / "kept").glob("*.json"))) == 2
    assert_nothing_left(marked_env)


@pytest.mark.slow
def test_a_trap_does_not_change_the_status(tmp_path, marked_env):
    arguments = [
        "run",
        "fsdp1",
        "-p",
        "backend",
        "eager",
        "-p",
        "variant_backend",
        "eager",
        "-p",
        "steps",
        "1",
    ]
    status, output = cookbook(*arguments, cwd=tmp_path, env=marked_env)
    assert (status, "without_use_orig_params: not_compiled" in output) == (0, True), output
    assert "ERROR" not in output and "FSDP with use_orig_params=False" in output


@pytest.mark.slow
def test_a_refusal_from_inside_the_notebook_is_wrong_usage_too(tmp_path, marked_env):
    arguments = ["run", "tensor_parallel", "-p", "world_size", "3"]
    status, output = cookbook(*arguments, cwd=tmp_path, env=marked_env)
    assert status == 2, output
    assert "Values of world_size that fit: 1, 2, 4" in output
    assert list(tmp_path.rglob("*.json")) == []


@pytest.mark.slow
def test_papermill_runs_a_released_notebook_with_other_parameters(root, tmp_path, marked_env):
    marked_env["PATH"] = f"{BIN}{os.pathsep}{marked_env['PATH']}"
    command = [
        BIN / "papermill",
        root / "tests/data/released/0d71c73/real_models.ipynb",
        "out.ipynb",
    ]
    chosen = {"optimize_ddp": "false", "world_size": "3", "precision": "bf16", "steps": "2"}
    chosen |= {"backend": "aot_eager", "model": "training:tiny", "results_dir": "results"}
    flags = [word for pair in chosen.items() for word in ("-p", *pair)]
    status, output = call(*command, *flags, cwd=tmp_path, env=marked_env)
    assert status == 0, output
    found = results(tmp_path / "results")
    main = found["compile_then_wrap"]
    assert (main["verdict"], main["recommended"], main["optimize_ddp"]) == ("pass", True, False)
    assert (main["compiled_graphs"], main["precision"]) == ([1, 1, 1], "bf16")

    status, output = call(*command, "-p", "world_sise", "3", cwd=tmp_path, env=marked_env)
    assert status != 0
    assert "Unknown parameter 'world_sise'" in output
    assert_nothing_left(marked_env)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, root, tmp_path, marked_env):
    def must(*command, cwd=tmp_path):
        status, output = call(*command, cwd=cwd, env=marked_env)
        assert status == 0, output
        return output

    copy = tmp_path / "copy"
    for folder in ("helpers", "notebooks", "examples"):
        shutil.copytree(root / folder, copy / folder)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(root / file, copy)
    if source == "wheel":
        must(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", copy)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "x"]):
            must("git", *words, cwd=copy)
        requirement = f"git+{copy.as_uri()}"

    # A new environment that already has a torch: it borrows this one's packages.
    must(sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = tmp_path / "env/bin/python"
    must(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", requirement)
    assert (packages / "compile_cookbook/notebooks/ddp/ddp.ipynb").exists()
    assert (packages / "compile_cookbook/examples/train_ddp.py").exists()
    assert not (packages / "torch").exists()
    shutil.rmtree(copy)

    page = ["real_models", "-p", "optimize_ddp", "off"]
    output = must(tmp_path / "env/bin/compile-cookbook", "run", *page, *TINY)
    assert "compile_in_place: pass" in output and "ERROR" not in output
    assert_nothing_left(marked_env)
