"""Faults in single tensors, planted in the recordings of a few real two-rank runs."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch import nn

from compile_cookbook.core.formats.results import Problem
from compile_cookbook.core.recording import InMemory
from compile_cookbook.workloads import small_transformer
from recorded import recipe_launcher, record
from training import Net, culprit, sgd, tiny


class BesideBf16(Net):
    """A frozen bf16 layer that the loss does not depend on."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(4, 4, dtype=torch.bfloat16).requires_grad_(False)


WORKLOADS = {
    "adamw": tiny(),
    "sgd": tiny(optimizer=sgd),
    "batchnorm": tiny(partial(Net, partial(nn.BatchNorm1d, 32))),
    "beside_bf16": tiny(BesideBf16),
    "transformer": small_transformer(),
}


@pytest.fixture(scope="module")
def run():
    with ExitStack() as stack:

        @cache
        def recorded(workload="adamw", precision="fp32", steps=4):
            launcher = stack.enter_context(recipe_launcher())
            return record(launcher, WORKLOADS[workload], steps, precision=precision)

        yield lambda workload="adamw", precision="fp32", steps=4: recorded(
            workload, precision, steps
        )


def times(factor):
    return lambda tensor: tensor * factor


def on_rank_1(number, rank):
    return rank == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("workload", ["adamw", "sgd"])
def test_the_loop_passes_with_no_fault(run, workload, precision):
    result = run(workload, precision).judge()
    assert result.verdict == "pass", repr(result)
    # A step has a loss, 6 gradients and 6 updates on each rank, and 12 tensors on the replica.
    assert result.compared == 4 * (2 * 13 + 12)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_gradient_zeroed(run, precision):
    result = run(precision=precision).planted("second.weight", times(0))
    assert culprit(result) == (1, 0, "gradient", "second.weight")
    assert "is zero" in result.reason


@pytest.mark.parametrize("workload", ["adamw", "beside_bf16"])
def test_one_tensor_off_by_a_thousandth(run, workload):
    assert run(workload).judge().verdict == "pass"
    result = run(workload).planted("second.weight", times(1.001))
    assert culprit(result) == (1, 0, "gradient", "second.weight")
    assert result.culprit.scale == pytest.approx(1.001, abs=1e-5)


def test_a_thousandth_in_a_small_gradient_of_the_transformer(run):
    name = "blocks.2.attention.query.bias"
    assert culprit(run("transformer", steps=1).planted(name, times(1.001))) == (
        1,
        0,
        "gradient",
        name,
    )


def test_wrong_on_rank_1_only(run):
    result = run().planted("second.weight", times(1.01), when=on_rank_1)
    assert culprit(result) == (1, 1, "gradient", "second.weight")


def test_replicas_that_differ_by_less_than_bf16_rounding(run):
    result = run(precision="bf16").planted("second.weight", times(1.001), when=on_rank_1)
    assert culprit(result) == (1, 1, "replica", "second.weight")


def test_wrong_from_step_3_only(run):
    result = run().planted("second.weight", times(1.01), when=lambda number, rank: number >= 3)
    assert culprit(result) == (3, 0, "gradient", "second.weight")


def test_nan(run):
    def one_nan(tensor):
        return tensor.index_fill(0, torch.tensor(0), torch.nan)

    result = run().planted("last.bias", one_nan, when=lambda number, rank: number == 2)
    assert culprit(result) == (2, 0, "gradient", "last.bias")
    assert "not finite" in result.reason
    assert "NaN" not in result.to_json()


def test_a_gradient_that_is_none(run):
    result = run().planted("last.bias", lambda tensor: None)
    assert culprit(result) == (1, 0, "gradient", "last.bias")
    assert "is None" in result.reason


@pytest.mark.parametrize(
    ("table", "name", "kind"),
    [
        ("gradients", "last.bias", "gradient"),
        ("weights", "last.bias", "update"),
        ("buffers", "middle.running_var", "buffer"),
    ],
)
def test_a_name_that_one_rank_lacks(run, table, name, kind):
    result = run("batchnorm").planted(name, None, table, when=on_rank_1)
    assert culprit(result) == (1, 1, kind, name)
    assert result.culprit.problem is Problem.MISSING


def test_shards_must_cover_the_tensor(run):
    def first_half(step, number, rank):
        own = step.gradients["last.bias"]
        half = InMemory(own.values.load()[:2])
        record = replace(own, values=half, layout=replace(own.layout, shard=((range(2),),)))
        return replace(step, gradients={**step.gradients, "last.bias": record})

    assert run().judge(first_half).culprit.problem is Problem.NOT_COVERED


def test_a_batch_needs_a_loss_from_some_rank(run):
    result = run().judge(lambda step, number, rank: replace(step, loss=None) if rank else step)
    assert result.verdict == "inconclusive" and "no rank gave" in result.reason
