"""A gradient that depends on how the batch is divided is named, and correct loops stay silent."""

import re

import pytest

from loader_scripts import COMPILE, STEP, write
from user_scripts import check

pytestmark = pytest.mark.slow

ACCUMULATE = """
{before}(loss / {count}).backward()
if (index + 1) % {count} == 0:
    optimizer.step()
    optimizer.zero_grad()
"""
SMALL_BATCHES = "D.DataLoader(dataset, batch_size=4, sampler=sampler)"
FSDP1 = COMPILE + (
    "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
    "model = FSDP(net, use_orig_params=True, device_id=torch.device('cpu'))"
)
FSDP2 = (
    "from torch.distributed.fsdp import fully_shard\n"
    "model = fully_shard(torch.compile(net, backend='eager'))\n"
)
TENSOR_PARALLEL = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel as tp
plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
model = tp.parallelize_module(net, init_device_mesh("cpu", (world,)), plan)
net.compile(backend="eager")
"""
CLIP = "loss.backward()\n{}\noptimizer.step()\noptimizer.zero_grad()"

# Each value has the script's parts, and a pattern that the warning must match.
FAULTS = {
    "a_summed_loss": (
        {"loss": "loss = F.cross_entropy(model(x), y, reduction='sum')"},
        r"0\.5 times.*sum over the samples \(at .*train.py:\d+\)",
    ),
    "a_factor_that_clipping_hides": (
        {
            "wrap": FSDP2,
            "loss": "loss = 100 * world * F.cross_entropy(model(x), y)",
            "update": CLIP.format("nn.utils.clip_grad_norm_(model.parameters(), 0.1)"),
        },
        "2 times",
    ),
    "ignored_targets_in_bf16": (
        {
            "loss": "with torch.autocast('cpu', torch.bfloat16):\n"
            "    loss = F.cross_entropy(model(x), y.where(x[:, 5] > -0.3, -100))"
        },
        r"mean of its own terms.*train.py:\d+",
    ),
    "clipping_a_flat_shard": (
        {
            "wrap": FSDP1,
            "update": CLIP.format("nn.utils.clip_grad_norm_(model.parameters(), 100.0)"),
        },
        "shard's own norm",
    ),
    "clipping_a_shard_by_hand": (
        {
            "wrap": FSDP2,
            "update": CLIP.format(
                "shards = [p.grad.to_local() for p in model.parameters()]\n"
                "norm = torch.stack([g.norm() for g in shards]).norm()\n"
                "for g in shards: g.mul_((0.01 / norm).clamp(max=1))"
            ),
        },
        "shard's own norm",
    ),
    "clearing_each_micro_batch": (
        {
            "loader": SMALL_BATCHES,
            "update": ACCUMULATE.format(before="optimizer.zero_grad()\n", count=2),
        },
        "swap places",
    ),
    "negatives_from_one_rank": (
        {"loss": "z = model(x)\nloss = F.cross_entropy(z @ z.T * 5, torch.arange(len(z)))"},
        "which other samples",
    ),
}
CORRECT = {
    "batch_norm_and_dropout": {
        "net": "nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), "
        "nn.Linear(32, 4))",
        "loader": "D.DataLoader(dataset, 8, sampler=sampler, num_workers=2, "
        "persistent_workers=True)",
    },
    "noise_and_mixup_in_the_loop": {
        "setup": "torch.manual_seed(rank)",
        "loss": """
            share, other = float(np.random.beta(1, 1)), torch.randperm(len(x))
            x = share * x + (1 - share) * (x[other] + x.flip(0)) / 2 + torch.randn_like(x)
            scores = model(x * torch.rand(len(x), 1) * torch.randint(1, 4, (len(x),))[:, None])
            loss = share * F.cross_entropy(scores, y) + F.cross_entropy(scores, y[other])
        """,
    },
    "a_rate_and_an_accumulation_from_the_world_size": {
        "loader": SMALL_BATCHES,
        "optimizer": "torch.optim.AdamW(model.parameters(), lr=1e-2 * world)",
        "update": ACCUMULATE.format(before="", count="(4 // world)"),
    },
    "a_global_batch_size_and_sharded_random_weights": {
        "loader": "D.DataLoader(dataset, batch_size=16 // world, sampler=sampler)",
        "wrap": FSDP2
        + "torch.manual_seed(rank)\n"
        + "for p in net.parameters(): p.data.to_local().normal_(std=0.2)",
        "update": CLIP.format("nn.utils.clip_grad_norm_(model.parameters(), 0.1)"),
    },
    "tensor_parallelism": {
        "wrap": TENSOR_PARALLEL,
        "sampler": "D.DistributedSampler(dataset, 1, 0)",
    },
    "validation_from_an_iterator_that_came_first": {
        "setup": "held_out = iter(D.DataLoader(dataset, 4))",
        "update": STEP + "if index % 2 == 0:\n    with torch.no_grad(): net(next(held_out)[0])",
    },
    "a_variable_that_is_set_before_torch_is_imported": {"first": "os.environ['RUN_NAME'] = 'a'"},
    "a_module_around_a_wrapper_that_one_rank_goes_without": {
        "wrap": COMPILE + "model = nn.ModuleDict({'trained': DDP(net) if world > 1 else net})",
        "loss": "loss = F.cross_entropy(model['trained'](x), y)",
    },
    "a_loss_on_the_meta_device": {
        "setup": "F.cross_entropy(torch.ones(2, 3, device='meta', requires_grad=True), "
        "torch.ones(2, device='meta').long())"
    },
    "clipping_with_fsdp1": {"wrap": FSDP1, "update": CLIP.format("model.clip_grad_norm_(0.1)")},
}
# These are correct too, but one or both of the comparisons cannot be made.
LEFT_OUT = {
    "a_sum_over_the_batch_size": (
        {"loss": "loss = F.cross_entropy(model(x), y, reduction='sum') / 8"},
        "ok .*divided by a constant",
    ),
    "a_loss_over_the_number_of_batches": (
        {"loss": "loss = F.cross_entropy(model(x), y) / len(loader)"},
        "ok .*divided by a constant",
    ),
    "noise_from_a_generator_of_its_own": (
        {
            "setup": "generator = np.random.default_rng(rank)",
            "loss": "x = x + torch.tensor(generator.normal(size=x.shape), dtype=x.dtype)\n"
            "loss = F.cross_entropy(model(x), y)",
        },
        "skipped .*generator of its own",
    ),
    "a_script_that_needs_two_ranks": ({"setup": "assert world == 2"}, "ok .*AssertionError"),
    "no_loader": (
        {"loader": "[dataset[rank + 2 * n :: 12] for n in range(6)]"},
        "skipped .*no batches from a DataLoader",
    ),
}


def one_process_line(result):
    assert result.verdict == "pass", repr(result)
    (line,) = (one for one in result.checklist if one.question == "matches_one_process")
    return f"{line.status} {line.text}"


def answer(tmp_path, parts):
    result = check(write(tmp_path, **parts), steps=4)
    print(repr(result))
    return one_process_line(result), [one.kind for one in result.warnings]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name, tmp_path):
    parts, pattern = FAULTS[name]
    text, kinds = answer(tmp_path, parts)
    assert kinds == ["differs_from_one_process"] and re.search(pattern, text)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_loop_matches_one_process(name, tmp_path):
    text, kinds = answer(tmp_path, CORRECT[name])
    assert not kinds and re.match("ok The gradients .* of one process", text)


@pytest.mark.parametrize("name", LEFT_OUT)
def test_what_cannot_be_compared_is_said(name, tmp_path):
    parts, pattern = LEFT_OUT[name]
    text, kinds = answer(tmp_path, parts)
    assert not kinds and re.match(pattern, text)


def test_a_quick_check_makes_no_further_run(tmp_path):
    result = check(write(tmp_path, loss="loss = model(x).sum()", update=STEP), quick=True)
    assert not result.warnings and len(result.logs) == 4


SUMMED = "loss = F.cross_entropy(model(x), y, reduction='sum')"
LIGHTNING = """
import lightning as L, torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 4), torch.nn.Dropout(0.1))
        self.net.compile(backend="eager")

    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch[0]), batch[1], reduction={reduction!r})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

torch.manual_seed(0)
points = torch.randn(96, 16)
loader = DataLoader(TensorDataset(points, points[:, :4].argmax(1)), batch_size=8)
options = dict(max_epochs=1, logger=False, enable_checkpointing=False)
L.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).fit(Classifier(), loader)
"""


def test_a_constant_factor_is_found_behind_a_shell_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, loss=SUMMED)
    (tmp_path / "job.sh").write_text("torchrun --standalone --nproc-per-node=2 train.py\n")
    result = check("bash", ["job.sh"], command=True, steps=4)
    assert re.match(r"warning .*0\.5 times", one_process_line(result))


@pytest.mark.parametrize(
    ("reduction", "pattern"),
    [("mean", "ok The gradients .* of one process"), ("sum", r"warning .*0\.5 times")],
)
def test_lightning_is_given_one_device(reduction, pattern, tmp_path):
    (path := tmp_path / "train.py").write_text(LIGHTNING.format(reduction=reduction))
    assert re.match(pattern, one_process_line(check(path, steps=4)))


def test_ranks_that_a_script_starts_by_hand_are_only_dealt_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path)
    (tmp_path / "job.sh").write_text(
        "export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29517\n"
        "RANK=1 python train.py & RANK=0 python train.py; wait\n"
    )
    result = check("bash", ["job.sh"], command=True, steps=4)
    assert re.match("ok .*dealt again.*could not make the job start only", one_process_line(result))
