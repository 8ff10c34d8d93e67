"""`model=llama` on the pages' own cells, with no edit to a plan."""

import pytest
import torch

from compile_cookbook.workloads import resolve
from pages import first_check
from test_cli import cookbook, results
from user_scripts import check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("page", "held"),
    [
        *[("ddp", 1), ("fsdp1", 0.5), ("fsdp2", 0.5), ("tensor_parallel", 0.54)],
        *[("ddp_tp", 0.54), ("fsdp_tp", 0.25), ("megatron", 0.54)],
    ],
)
def test_a_pages_recipe(page, held, tmp_path):
    result = first_check(page, tmp_path, model="llama", backend="aot_eager")
    assert (result.verdict, result.model, result.checkpoint_loads) == ("pass", "llama", True)
    assert result.held_share == pytest.approx(held, abs=0.01)
    assert all(facts.compiled_share > 0.9 and not facts.breaks for facts in result.ranks)


def test_on_gpus_it_has_a_billion_parameters_and_grouped_query_attention():
    with torch.device("meta"):
        model = resolve("llama", "cuda").model()
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(1.04e9, rel=0.01)
    assert model.config.num_key_value_heads < model.config.num_attention_heads


def test_run_only_prints_the_break_behind_not_compiled(tmp_path, marked_env):
    name = "llama_gradient_checkpointing_by_default"
    command = ["run", "fsdp2", "--only", name, "-p", "steps", "1"]
    status, output = cookbook(*command, cwd=tmp_path, env=marked_env | {"COLUMNS": "400"})
    assert status == 0 and "ran only a variant or trap" in output, output
    assert f"{name}: not_compiled" in output and "Mutating a variable" in output
    assert list(results(tmp_path / "cookbook-runs/fsdp2")) == [name]


SCRIPT = """
import torch
from compile_cookbook.workloads import resolve

workload = resolve("llama")
model = workload.model()
model.gradient_checkpointing_enable()
for layer in model.model.layers:
    layer.compile(backend="aot_eager")
optimizer = workload.optimizer(model.parameters())
tokens, targets = workload.batch(0, 2)
workload.loss(model(tokens), targets).backward()
optimizer.step()
"""


def test_check_names_the_setting_that_a_checkpointed_llama_needs(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = check(tmp_path / "train.py", world_size=1, steps=1)
    assert result.verdict == "not_compiled", repr(result)
    assert "skip_fwd_side_effects_in_bwd_under_checkpoint" in result.fix
