"""A model that is too large to record whole is compared by sketches."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from compile_cookbook.core.formats.results import Note
from compile_cookbook.core.projection import projection
from user_scripts import check, write

SHAPES = [(2000, 2000), (4096, 1024), (1021, 2042), (3, 200_000)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_sketch_keeps_the_size_of_every_kind_of_error(shape):
    torch.manual_seed(0)
    errors = {name: torch.zeros(shape) for name in ("row", "column", "element")}
    errors["row"][1], errors["column"][:, 7], errors["element"][2, 5] = 1, 1, 1
    errors |= {"offset": torch.ones(shape), "noise": torch.randn(shape)}
    errors["rank one"] = torch.randn(shape[0], 1) * torch.randn(shape[1])
    values = torch.randn(shape).double()
    for name, error in errors.items():
        estimate = (projection(values + error) - projection(values)).norm() / error.double().norm()
        assert estimate == pytest.approx(1, abs=0.1), name


# 8M parameters, which three steps would make 224 MB.
LARGE = {
    "layers": "self.up, self.wide = nn.Linear(32, 2800), nn.Linear(2800, 2800)\n"
    "self.down = nn.Linear(2800, 32)",
    "optimizer": "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)",
}
FORWARD = """
    weight = self.wide.weight
    if torch.compiler.is_compiling():
        weight = weight + {} * (weight - weight.detach())
    x = self.down(F.linear(self.up(x), weight, self.wide.bias).tanh())
"""
FSDP2 = "from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(fast(net))"
ZERO = "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n"
ZERO += "optimizer = Zero(model.parameters(), torch.optim.Adam, lr=1e-4)"
SAVES = "loss_of(model).backward()\noptimizer.step()\nnet.zero_grad()\ntorch.save(1, f'{rank}.pt')"


def large(folder, error="0.0", out=None, **parts):
    return check(write(folder, **LARGE | {"forward": FORWARD.format(error)} | parts), out=out)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [{"backend": "inductor"}, {"wrap": FSDP2}], ids=["ddp", "fsdp2"])
def test_a_correct_one_passes_and_leaves_no_file_made_from_stand_ins(parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = large(tmp_path, out="kept", loop=SAVES, **parts)
    assert (result.verdict, result.warnings, len(result.logs)) == ("pass", [], 4), repr(result)
    assert Note.PROJECTED in result.note_kinds
    assert (result.files.dropped, list(tmp_path.rglob("*.pt"))) == (["0.pt", "1.pt"], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "parts"),
    [
        ("0.001", {}),
        ("0.1 * (torch.arange(2800) == 5)", {}),
        ("0.1 * (torch.arange(2800) == 2000)[:, None]", {"wrap": FSDP2}),
    ],
    ids=["a tenth of a percent", "one column", "one row of the second shard"],
)
def test_a_small_error_in_one_tensor_is_caught(error, parts, tmp_path):
    result = large(tmp_path, error, **parts)
    assert (result.verdict, result.culprit.name) == ("mismatch", "wide.weight"), repr(result)
    assert result.culprit.rank == len(parts)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [{}, {"optimizer": ZERO}], ids=["adamw", "zero"])
def test_stand_ins_do_not_hide_a_missing_all_reduce(parts, tmp_path):
    result = large(tmp_path, wrap="net.first = DDP(net.first)\nmodel = fast(net)", **parts)
    assert (result.verdict, result.culprit.kind) == ("mismatch", "replica"), repr(result)


@pytest.mark.slow
def test_too_little_room_is_refused_at_the_first_step(root, tmp_path, marked_env):
    small = 'mount -t tmpfs -o size=60m none "$TMPDIR"; exec "$@"'
    inside = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", small, "sh"]
    if subprocess.run([*inside, "true"], env=marked_env).returncode:
        pytest.skip("this machine allows no mount namespace")
    command = [Path(sys.executable).with_name("compile-cookbook"), "check"]
    command += [root / "tests/cases/sized_ddp.py", "--width", "1000", "--depth", "5"]
    done = subprocess.run([*inside, *command], env=marked_env, capture_output=True, text=True)
    assert done.returncode == 2, done
    assert all(text in done.stderr for text in ("220 MB", marked_env["TMPDIR"], "Point TMPDIR"))
