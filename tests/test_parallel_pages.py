"""The pipeline, context, expert, in-graph and LoRA pages can fail, and refuse what cannot fit."""

import pytest
from click.testing import CliRunner

from compile_cookbook import Cookbook, UsageError
from compile_cookbook.cli import main
from compile_cookbook.core.topology import Topology
from pages import first_check

FAULTS = {
    "gradients_summed_over_micro_batches": (
        "pipeline",
        [("loss_fn=token_loss", "loss_fn=token_loss, scale_grads=False"), (", clip_norm=0.5", "")],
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
        [("return DDP(model)", "return model")],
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
