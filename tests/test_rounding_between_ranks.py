"""On GPUs, tensor-parallel ranks may round an unsharded weight's gradient each in its own way.

A real two-rank run is recorded on the CPU. Copies of it get such rounding, or a fault, on rank 1.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from compile_cookbook.core.recording import TensorRecord, in_memory
from compile_cookbook.judge.replicas import compare_replicas
from compile_cookbook.judge.tolerances import Precision
from recorded import recipe_launcher, record
from test_sharding import tensor_parallel
from training import sgd, tiny, train

NAME = "last.weight"  # The plan leaves it whole.


@pytest.fixture(scope="module")
def run():
    with recipe_launcher() as launcher:
        function = partial(train, prepare=tensor_parallel)
        yield record(launcher, tiny(optimizer=sgd), 1, function, tp_size=2, precision="bf16")


def noise(share):
    def edit(tensor):
        drawn = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
        return tensor + share * drawn * tensor.square().mean().sqrt()

    return edit


def with_gradient(run, edit, device, follow=True):
    """Rank 1 gets another gradient and, with `follow`, the weight that SGD makes of it."""
    first, second = run.compiled_run.steps[0]
    gradient, weight = (table[NAME].values.load() for table in (second.gradients, second.weights))
    before, changed = weight + 0.1 * gradient, edit(gradient)

    def put(table, tensor):
        return {
            **table,
            NAME: TensorRecord(in_memory({NAME: tensor})[NAME].values, table[NAME].layout),
        }

    moved = before - 0.1 * changed if follow else before
    second = replace(
        second, gradients=put(second.gradients, changed), weights=put(second.weights, moved)
    )
    ranks = [replace(s, conditions=replace(s.conditions, device=device)) for s in (first, second)]
    as_a_script = [replace(step, before=put(step.weights, before)) for step in ranks]
    return ranks, as_a_script


@pytest.mark.parametrize(
    ("edit", "device", "follow", "verdict"),
    [
        (noise(3e-3), "cuda", True, "pass"),
        (noise(3e-3), "cpu", True, "mismatch"),
        (noise(0.1), "cuda", True, "mismatch"),
        (lambda gradient: gradient * 1.007, "cuda", True, "mismatch"),
        (noise(3e-3), "cuda", False, "mismatch"),
    ],
    ids=["rounding", "on_a_cpu", "too_far", "clipped_by_its_own_norm", "not_updated"],
)
def test_a_recipe_and_a_script(run, edit, device, follow, verdict):
    ranks, as_a_script = with_gradient(run, edit, device, follow)
    result = run.judge(lambda step, number, rank: ranks[rank])
    assert result.verdict == verdict, repr(result)
    rows = compare_replicas([as_a_script], Precision(all_low=True))
    assert {row.name for row in rows if row.failed} == ({NAME} if verdict != "pass" else set())


def test_a_small_gradient_that_is_never_reduced_is_no_pass_in_a_script(run):
    _, ranks = with_gradient(run, noise(1.0), "cuda")
    small = [
        {**s.gradients, **in_memory({NAME: 1e-5 * s.gradients[NAME].values.load()})} for s in ranks
    ]
    ranks = [replace(step, gradients=table) for step, table in zip(ranks, small, strict=True)]
    rows = compare_replicas([ranks], Precision(all_low=True))
    assert [(r.name, r.failed) for r in rows if r.failed or not r.judgeable] == [(NAME, False)]
