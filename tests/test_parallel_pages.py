"""The pipeline, context, expert, in-graph and LoRA pages.

They find a mistake in their own cells, divide a reader's model, and refuse what cannot fit.
"""

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn

from compile_cookbook import Cookbook, UsageError, Workload
from compile_cookbook.cli import main
from compile_cookbook.core.topology import Topology
from pages import first_check

FAULTS = {
    "gradients_summed_over_micro_batches": (
        "pipeline",
        [("loss_fn=", "scale_grads=False, loss_fn="), ("clip_norm=0.5", "clip_norm=None")],
        ("gradient", "tokens.weight", 4),
    ),
    "a_block_in_no_stage": (
        "pipeline",
        [("!= index:", "!= index or number == 3:")],
        ("loss", "loss", None),
    ),
    "loss_divided_by_the_group_twice": (
        "context_parallel",
        [("loss.backward()", "(loss / job.cp_size).backward()")],
        ("gradient", "tokens.weight", 0.5),
    ),
    "tokens_sent_to_a_ranks_first_expert": (
        "expert_parallel",
        [("up[expert], down[expert]", "up[0], down[expert]")],
        ("loss", "loss", None),
    ),
    "a_sum_in_place_of_a_mean": (
        "in_graph",
        [('Partial("avg")', 'Partial("sum")'), ("width=512", "width=32")],
        ("gradient", "tokens.weight", 2),
    ),
    "adapters_with_no_wrapper": (
        "lora",
        [("DDP(peft_model)", "peft_model")],
        ("gradient", "model.layers.0.self_attn.q_proj.lora_B.default.weight", None),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("page", "changes", "expected"), FAULTS.values(), ids=FAULTS)
def test_one_mistake_in_a_pages_own_cells_is_found(page, changes, expected, tmp_path):
    result = first_check(page, tmp_path, changes, steps=1)
    assert result.verdict == "mismatch", repr(result)
    found = result.culprit
    assert (found.kind, found.name, found.scale and round(found.scale, 3)) == expected


def readers_workload(*, takes_positions=False, attends=False):
    """Return a model with none of the built-in names, float inputs and an MSE loss.

    The classes are local so that they travel to the ranks by value.
    """

    class FeedForward(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc_in, self.fc_out = nn.Linear(16, 32), nn.Linear(32, 16)

        def forward(self, x):
            return self.fc_out(F.silu(self.fc_in(x)))

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.ln, self.ffn = nn.LayerNorm(16), FeedForward()

        def forward(self, x):
            if attends:
                heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
                mixed = F.scaled_dot_product_attention(heads, heads, heads, scale=0.1)
                x = x + mixed.transpose(1, 2).flatten(2)
            return x + self.ffn(self.ln(x))

    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.wpe = nn.Linear(6, 16), nn.Embedding(8, 16)
            self.h = nn.ModuleList([Layer(), Layer()])
            self.ln_f, self.readout = nn.LayerNorm(16), nn.Linear(16, 3)

        def run(self, x, positions):
            x = self.project(x) + self.wpe(positions)
            for layer in self.h:
                x = layer(x)
            return self.readout(self.ln_f(x))

        def forward(self, x):
            return self.run(x, torch.arange(x.size(1)))

    class WithPositions(Regressor):
        def forward(self, x, position_ids=None):
            return self.run(x, torch.arange(x.size(1)) if position_ids is None else position_ids)

    def batch(index, size):
        x = torch.randn(size, 8, 6)
        return x, x[..., :3].roll(1, -1)

    return Workload(WithPositions if takes_positions else Regressor, batch, F.mse_loss)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["pipeline", "expert_parallel"])
def test_a_readers_model_is_divided_with_no_edit(page, tmp_path):
    result = first_check(page, tmp_path, model=readers_workload())
    assert (result.verdict, result.checkpoint_loads) == ("pass", True), repr(result)
    assert result.held_share < 0.6


@pytest.mark.slow
def test_a_readers_attention_is_divided_with_no_edit(tmp_path):
    workload = readers_workload(takes_positions=True, attends=True)
    result = first_check("context_parallel", tmp_path, model=workload)
    assert (result.verdict, result.checkpoint_loads) == ("pass", True), repr(result)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["pipeline", "context_parallel"])
def test_a_model_from_transformers_is_divided_with_no_edit(page, tmp_path):
    result = first_check(page, tmp_path, model="llama", depth=2, steps=1)
    assert (result.verdict, result.checkpoint_loads) == ("pass", True), repr(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"attends": True}, "forward takes position_ids"),
        ({"takes_positions": True}, "calls F.scaled_dot_product_attention"),
    ],
    ids=["no_position_ids", "no_attention"],
)
def test_context_parallel_says_why_it_cannot_divide_a_model(options, words, tmp_path):
    result = first_check("context_parallel", tmp_path, model=readers_workload(**options))
    assert result.verdict == "unsupported" and words in result.reason, repr(result)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"world_size": 3, "pp_size": 2}, "World sizes that fit: 2, 4, 6, 8.*pp_size can be 3"),
        ({"world_size": 5, "pp_size": 5}, "4 blocks. Values of pp_size that fit: 1, 2, 3, 4"),
        ({"world_size": 6, "pp_size": 2, "tp_size": 2}, "pp_size=2 and tp_size=2.* 4, 8, 12"),
        ({"world_size": 3, "cp_size": 3}, "cp_size that fit: 1, 2, 4"),
        ({"cp_size": 2, "sequence_length": 33}, "sequence_length that fit: 32, 34"),
        ({"world_size": 3, "experts": 4}, "World sizes that fit: 1, 2, 4.*experts can be 3, 6"),
        ({"experts": 1}, "2 or more"),
        ({"model": "vit", "depth": 3}, "depth sizes only small and llama"),
    ],
)
def test_a_size_that_does_not_fit_is_refused_with_those_that_would(parameters, words):
    with pytest.raises(UsageError, match=words):
        Cookbook(**parameters)


def test_more_interleaved_stages_than_blocks_are_refused():
    with pytest.raises(UsageError, match=r"makes 6 stages.*pp_size that fit: 1, 2\."):
        Cookbook(world_size=3, pp_size=3).check("x", lambda job: None, stages_per_rank=2)


@pytest.mark.parametrize("page", ["pipeline", "context_parallel", "expert_parallel"])
def test_run_refuses_before_it_makes_a_folder(page, tmp_path):
    out = tmp_path / "out"
    done = CliRunner().invoke(main, ["run", page, "-p", "world_size", "3", "--out", str(out)])
    assert (done.exit_code, out.exists()) == (2, False) and "that fit" in done.output


def test_ranks_share_a_batch_by_their_data_parallel_index():
    mesh = Topology(8, tp_size=2, pp_size=2)
    assert mesh.data_groups == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert [mesh.place(rank) for rank in (0, 3, 4, 7)] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert Topology(4, cp_size=2).data_groups == [[0, 1], [2, 3]]
