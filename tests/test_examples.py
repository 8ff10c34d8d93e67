"""The scripts in examples/ run as their first lines say, and `check` passes them."""

import re

import pytest

from compile_cookbook.commands.recipes import all_recipes
from leftovers import assert_nothing_left
from scripts_as_copied import command_of, launch
from snippets import EXAMPLES, example
from user_scripts import check

NAMES = sorted(all_recipes())
START_THEIR_OWN_RANKS = {"ray_train", "xla"}  # test_xla.py runs the second.
FRAMEWORKS = [
    "ray_train",
    "lightning",
    "fabric",
    "accelerate",
    "hf_trainer",
    "deepspeed",
    "megatron",
]


def test_each_page_has_a_script_that_stands_alone():
    assert sorted(EXAMPLES.glob("*.py")) == sorted(map(example, NAMES))
    for name in NAMES:
        assert not re.search(r"compile_cookbook|sys\.path", example(name).read_text())
        assert f" train_{name}.py" in command_of(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(NAMES) - START_THEIR_OWN_RANKS))
def test_check_passes_all_of_its_steps(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ranks = int(re.search(r"--nproc-per-node=(\d)", command_of(name))[1])
    result = check(example(name), world_size=ranks, steps=10, timeout=600)
    assert (result.verdict, result.backend, result.steps) == ("pass", "inductor", 10), repr(result)
    assert not result.warnings, repr(result)
    assert result.compared and all(len(facts.losses) == 10 for facts in result.ranks)
    sharded = re.search("fsdp|tp|tensor|checkpoints|megatron|in_graph|expert", name)
    assert (result.held_share < 0.6) == bool(sharded)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(NAMES) - START_THEIR_OWN_RANKS))
def test_its_cuda_branch_passes_with_cuda_emulated(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = "def main() -> None:\n"
    first_lines = (
        "    import torch\n"
        "    assert torch.cuda.device_count() == int(__import__('os').environ['WORLD_SIZE'])\n"
        "    torch.compiler.set_default_backend('aot_eager')\n"
    )
    source = example(name).read_text()
    assert source.count(main) == 1
    (tmp_path / "train.py").write_text(source.replace(main, main + first_lines))
    ranks = int(re.search(r"--nproc-per-node=(\d)", command_of(name))[1])
    result = check(tmp_path / "train.py", world_size=ranks, device="cpu", quick=True, steps=2)
    assert result.verdict == "pass" and "rehearsal" in result.note_kinds, repr(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp_tp", *FRAMEWORKS])
def test_its_launch_command_trains_to_the_end(name, tmp_path, marked_env):
    assert "step 9: loss" in launch(name, tmp_path, marked_env)
    assert_nothing_left(marked_env)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "again"), [("checkpoints", range(10, 20)), ("torchrun", [])])
def test_a_second_launch_resumes(name, again, tmp_path, marked_env):
    for expected in (range(10), again):
        steps = re.findall(r"step (\d+): loss", launch(name, tmp_path, marked_env))
        assert list(map(int, steps)) == list(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "verdict"),
    [
        # Its head is under no wrapper, so the check cannot tell it from a shard cut by hand.
        ("megatron", "self.up(copied)", "self.up(x)", "inconclusive"),
        ("deepspeed", "return x +", "return (1 + torch.compiler.is_compiling()) * x +", "mismatch"),
    ],
    ids=["no_gradient_reduction", "wrong_when_compiled"],
)
def test_one_mistake_in_a_script_is_no_pass(name, old, new, verdict, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = example(name).read_text().replace("compile(", 'compile(backend="eager", ')
    assert source.count(old) == 1
    (tmp_path / "train.py").write_text(source.replace(old, new))
    result = check(tmp_path / "train.py", steps=2)
    assert result.verdict == verdict, repr(result)
