"""The pure parts of comparing runs that divide a model or a batch in different ways."""

import numpy as np
import pytest
import torch

from compile_cookbook.core.placed_projection import placed_projection
from compile_cookbook.core.recording import InMemory, TensorRecord
from compile_cookbook.core.topology import Layout
from compile_cookbook.core.training import LoaderPass, Training
from compile_cookbook.instrument.by_name.dealing import deal
from compile_cookbook.instrument.by_name.taking import cut
from compile_cookbook.judge.rounds import find_rounds

WHOLE = torch.randn(60, 70, generator=torch.Generator().manual_seed(0))
ROWS, COLUMNS = (range(60),), (range(70),)
SHARDINGS = {
    "rows": [(WHOLE[r], ((r,), COLUMNS), False) for r in (range(31), range(31, 60))],
    "strided_columns": [
        (WHOLE[:, [*a, *b]], (ROWS, (a, b)), False)
        for a, b in [(range(20), range(40, 55)), (range(20, 40), range(55, 70))]
    ],
    "flat": [(WHOLE.view(-1)[r], ((r,),), True) for r in (range(999), range(999, 4200), range(0))],
}


def shards(name):
    return [(values, Layout((60, 70), shard, flat)) for values, shard, flat in SHARDINGS[name]]


@pytest.mark.parametrize("name", SHARDINGS)
def test_the_shards_projections_add_up_to_that_of_the_whole(name):
    total = sum(placed_projection(*shard) for shard in shards(name))
    np.testing.assert_allclose(total, placed_projection(WHOLE, Layout((60, 70))), atol=1e-12)


def test_a_projection_keeps_the_norm_of_a_constant_tensor():
    projected = placed_projection(torch.ones(500, 1021), Layout((500, 1021)))
    assert np.linalg.norm(projected) == pytest.approx((500 * 1021) ** 0.5, rel=0.1)


@pytest.mark.parametrize("target", SHARDINGS)
@pytest.mark.parametrize("source", SHARDINGS)
def test_any_shard_can_be_cut_from_any_other_sharding(source, target):
    tables = [{"w": TensorRecord(InMemory(values), layout)} for values, layout in shards(source)]
    for values, layout in shards(target):
        assert torch.equal(cut(tables, "w", layout), values)


@pytest.mark.parametrize(
    ("order", "parts", "expected"),
    [
        ("dealt again", 2, ["cdef", "ghab"]),
        ("reversed", 2, ["hgfe", "dcba"]),
        ("joined", 1, ["abcdefgh"]),
    ],
)
def test_dealing_keeps_every_sample(order, parts, expected):
    assert list(map("".join, deal([list("abcd"), list("efgh")], order, parts))) == expected


@pytest.mark.parametrize(
    ("fetched", "expected"),
    [
        ((1, 2, 3, 4, 5), ((1,), (0, 1, 2, 3))),
        ((5, 9, 13), ((4,), (0, 1, 2))),  # The framework fetches one batch ahead.
        ((0, 1, 1, 2, 2, 3, 3), ((1,), (-1, 0, 0, 1, 1, 2))),  # There are two optimizers.
        ((2, 4, 5, 5), ((2,), (0, 1))),  # The epoch ends in the middle of a step.
        ((3, 3, 3), None),
    ],
)
def test_the_batches_of_each_step(fetched, expected):
    rank = Training((LoaderPass(0, "", fetched, is_batched=True, trains=True),))
    found = find_rounds([rank, rank])
    assert (found and (found.strides, found.of_step)) == expected
