"""The tensor-parallel pages divide a reader's model, whose names they have never seen."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from compile_cookbook import Workload
from pages import first_check
from training import check, train

pytestmark = pytest.mark.slow


class Residual(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.fc_in = nn.Linear(16, hidden)
        self.fc_out = nn.Linear(hidden, 16)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.fc_out(F.gelu(self.fc_in(x)))


class Regressor(nn.Module):
    def __init__(self, hidden: int = 64) -> None:
        super().__init__()
        self.stem = nn.Linear(8, 16)
        self.h = nn.ModuleList(Residual(hidden) for _ in range(2))
        self.readout = nn.Linear(16, 8)

    def forward(self, points: Tensor) -> Tensor:
        x = self.stem(points)
        for block in self.h:
            x = block(x)
        return self.readout(x)


def shifted_points(index: int, size: int) -> tuple[Tensor, Tensor]:
    points = torch.randn(size, 8)
    return points, points.roll(1, dims=1)


def workload() -> Workload:
    return Workload(Regressor, shifted_points, F.mse_loss)


def odd_workload() -> Workload:
    return Workload(lambda: Regressor(hidden=63), shifted_points, F.mse_loss)


# Tensor parallelism halves 4,224 of the 4,536 parameters, and FSDP2 then halves them all.
@pytest.mark.parametrize(
    ("page", "held"),
    [("tensor_parallel", 0.534), ("ddp_tp", 0.534), ("fsdp_tp", 0.267), ("megatron", 0.534)],
)
def test_a_pages_recipe_divides_it_with_no_edit(page: str, held: float, tmp_path: Path) -> None:
    result = first_check(page, tmp_path, model=f"{__name__}:workload", backend="aot_eager")
    assert (result.verdict, result.checkpoint_loads) == ("pass", True), repr(result)
    assert not result.warnings, repr(result)
    assert result.held_share == pytest.approx(held, abs=0.001)


def test_megatron_names_the_layer_that_it_cannot_divide(tmp_path: Path) -> None:
    result = first_check("megatron", tmp_path, model=f"{__name__}:odd_workload")
    assert result.verdict == "unsupported", repr(result)
    assert "63 features of h.0.fc_in" in result.reason


def test_fsdp_does_not_hide_that_tensor_parallelism_divides_nothing():
    def only_fsdp(model, job):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model.compile(backend=job.backend)
        return fully_shard(model, mesh=mesh["dp"])

    settings = {"world_size": 4, "tp_size": 2, "backend": "eager", "steps": 2}
    result = check(prepare=only_fsdp, settings=settings)
    assert [one.kind for one in result.warnings] == ["nothing_sharded"], repr(result)


def test_a_late_unsupported_does_not_hide_what_was_recorded():
    def late(job):
        train(job)
        job.unsupported("This comes too late.")

    assert check(late, settings={"backend": "eager", "steps": 2}).verdict == "error"
