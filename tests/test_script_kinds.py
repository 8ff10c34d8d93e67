"""Each kind of script, written correctly and with a fault."""

import pytest

from user_scripts import check, write

pytestmark = pytest.mark.slow

ONLY_COMPILED = "if torch.compiler.is_compiling():\n    "
# The forward pass is untouched, and the gradient of the layers before this line is scaled.
SKEWED = ONLY_COMPILED + "x = x * {0} - (x * ({0} - 1)).detach()"
MESH = "mesh = dist.device_mesh.init_device_mesh('cpu', {})\n"
FSDP1 = """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
model = FSDP(fast(net), device_id=torch.device('cpu'), use_orig_params={})
"""
FSDP2 = (
    "from torch.distributed.fsdp import fully_shard\n{}model = fully_shard(fast(net), mesh=mesh)"
)
TP = {
    "layers": "self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)",
    "forward": "x = self.down(F.gelu(self.up(x)))",
    "wrap": "from torch.distributed.tensor.parallel import *\ndata.manual_seed(0)\n"
    + MESH.format("(2,)")
    + "model = fast(parallelize_module(net, mesh, "
    "dict(up=ColwiseParallel(), down=RowwiseParallel())))",
}
BY_HAND = {
    "wrap": "model = fast(net)",
    "loop": """
        loss_of(model).backward()
        for p in model.parameters():
            dist.all_reduce(p.grad)
        optimizer.step()
        optimizer.zero_grad()
    """,
}
CLOSURE = {
    "optimizer": "optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)",
    "loop": """
        def closure():
            optimizer.zero_grad()
            data.manual_seed(2 * step + rank)
            loss = loss_of(model)
            loss.backward()
            return loss
        optimizer.step(closure)
    """,
}
SCALED = """
    with torch.autocast('cpu', torch.float16):
        loss = loss_of(model)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""
SCALER = """
    optimizer = torch.optim.AdamW(model.parameters(), fused={})
    scaler = torch.amp.GradScaler('cpu', init_scale=2.0**22)  # The first steps overflow.
"""
RARE_OPTIMIZER = {
    "optimizer": """
        often = torch.optim.SGD(net.last.parameters(), lr=0.1)
        rarely = torch.optim.SGD(net.first.parameters(), lr=0.1)
    """,
    "loop": """
        loss_of(model).backward()
        often.step()
        if step % 5 == 4:
            rarely.step()
        net.zero_grad()
    """,
}

CORRECT = {
    "unseeded": {"seed": "", "data": "x = x * np.random.default_rng().random() * np.random.rand()"},
    "fsdp1": {"wrap": FSDP1.format(True)},
    "tensor_parallel": TP,
    "all_reduce_by_hand": BY_HAND,
    "closure": CLOSURE,
    "scaler": {"optimizer": SCALER.format(False), "loop": SCALED},
    "scaler_fused": {"optimizer": SCALER.format(True), "loop": SCALED},
    "compiled_optimizer": {
        "loop": "loss_of(model).backward()\nfast(optimizer.step)()\noptimizer.zero_grad()"
    },
    "zero_redundancy": {
        "optimizer": "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n"
        "optimizer = Zero(model.parameters(), torch.optim.Adam, lr=1e-2)"
    },
    "reduced_inside_the_optimizer": {
        "wrap": "model = fast(net)",
        "optimizer": """
            class Reducing(torch.optim.SGD):
                def step(self):
                    for p in net.parameters():
                        dist.all_reduce(p.grad)
                    super().step()
            optimizer = Reducing(net.parameters(), lr=0.1)
        """,
    },
    "averaged_copy": {
        "wrap": "model = DDP(fast(net))\nboth = nn.ModuleList([model, Net().requires_grad_(False)])"
    },
    "ends_early": {"steps": "2"},
    "dropout_after_a_convolution": {
        "backend": "inductor",
        "layers": "self.conv = nn.Conv2d(2, 2, 3, padding=1)",
        "forward": "x = F.dropout(self.conv(x.view(8, 2, 4, 4)), 0.5).flatten(1)",
    },
}


@pytest.mark.parametrize("kind", CORRECT)
def test_a_correct_script_passes(kind, tmp_path):
    result = check(write(tmp_path, **CORRECT[kind]))
    assert (result.verdict, result.warnings) == ("pass", []), repr(result)
    assert [facts.breaks for facts in result.ranks] == [[], []] or kind == "compiled_optimizer"
    assert [facts.compiled_share for facts in result.ranks] == [1, 1]
    assert (result.held_share < 0.9) == (kind in ("fsdp1", "tensor_parallel"))


def test_a_rendezvous_file_is_not_left_for_the_next_run(tmp_path):
    place = f"'file://{tmp_path}/store', rank=int(os.environ['RANK']), world_size=2"
    result = check(write(tmp_path, start=f"dist.init_process_group('gloo', {place})"))
    assert result.verdict == "pass", repr(result)
    assert not (tmp_path / "store").exists()


def test_under_hsdp_shards_differ_and_replicas_are_compared(tmp_path):
    mesh = MESH.format("(2, 2), mesh_dim_names=('replicate', 'shard')")
    result = check(write(tmp_path, wrap=FSDP2.format(mesh)), world_size=4, steps=1)
    assert (result.verdict, result.held_share) == ("pass", 0.5), repr(result)
    result = check(write(tmp_path, wrap=FSDP2.format(mesh), seed=""), world_size=4, steps=1)
    assert (result.verdict, result.culprit.kind, result.culprit.rank) == ("mismatch", "replica", 2)


WRONG_WITH_COMPILE = {
    "a_tenth_of_a_percent": ({"forward": SKEWED.format(1.001)}, 1),
    "fsdp1": ({"forward": SKEWED.format(2), "wrap": FSDP1.format(True)}, 1),
    "fsdp2": ({"forward": SKEWED.format(2), "wrap": FSDP2.format(MESH.format("(2,)"))}, 1),
    "closure": ({"forward": SKEWED.format(2), **CLOSURE}, 1),
    "rare_optimizer": ({"forward": SKEWED.format(2), **RARE_OPTIMIZER}, 1),
}


@pytest.mark.parametrize("kind", WRONG_WITH_COMPILE)
def test_a_wrong_gradient_is_named(kind, tmp_path):
    parts, step = WRONG_WITH_COMPILE[kind]
    result = check(write(tmp_path, **parts), find_cause=True)
    assert (result.verdict, result.without_compile_too) == ("mismatch", False), repr(result)
    found = result.culprit
    assert (found.step, found.kind, found.name) == (step, "gradient", "first.weight")
    assert (result.cause.module, result.cause.departs, result.cause.part) == (
        "",
        "gradient",
        "Dynamo",
    )


def test_a_compiled_update_that_is_wrong(tmp_path):
    optimizer = """
        class Hasty(torch.optim.SGD):
            @torch.no_grad()
            @fast
            def step(self):
                for p in net.parameters():
                    p -= p.grad * (0.2 if torch.compiler.is_compiling() else 0.1)
        optimizer = Hasty(net.parameters())
    """
    result = check(write(tmp_path, optimizer=optimizer))
    assert (result.verdict, result.culprit.kind) == ("mismatch", "update"), repr(result)


REPLICAS_DIFFER = {
    "tensor_parallel_unseeded": (TP | {"seed": ""}, "start-with-different"),
    "wrapper_bypassed": ({"wrap": "wrapper = DDP(net)\nmodel = fast(net)"}, "not-synchronised"),
    "no_wrapper_and_no_seed": ({"wrap": "model = fast(net)", "seed": ""}, "start-with-different"),
}


@pytest.mark.parametrize("kind", REPLICAS_DIFFER)
def test_replicas_that_differ(kind, tmp_path):
    parts, entry = REPLICAS_DIFFER[kind]
    result = check(write(tmp_path, **parts))
    assert (result.verdict, result.without_compile_too) == ("mismatch", True), repr(result)
    assert result.culprit.kind == "replica" and entry in result.troubleshooting


NOT_COMPILED = {
    "validation_with_gradients_on": (
        {
            "wrap": "model, judge = DDP(net), fast(net)",
            "loop": "loss_of(judge)\nloss_of(model).backward()\noptimizer.step()\nnet.zero_grad()",
        },
        "only-validation",
    ),
    "built_in_layers": ({"wrap": "model = fast(DDP(nn.Sequential(nn.Linear(16, 4))))"}, "nothing"),
}


@pytest.mark.parametrize("kind", NOT_COMPILED)
def test_compiled_code_must_train(kind, tmp_path):
    parts, entry = NOT_COMPILED[kind]
    result = check(write(tmp_path, **parts))
    assert (result.verdict, result.compiled_graphs) == ("not_compiled", [0, 0]), repr(result)
    assert entry in result.troubleshooting


INCONCLUSIVE = {
    "cannot_be_seeded": ({"data": "x = x + random.SystemRandom().random()"}, "disagree with each"),
    "seeded_by_the_clock": ({"seed": "torch.manual_seed(time.time_ns())"}, "another seed"),
    "runs_only_once": (
        {"seed": "torch.manual_seed(0)\nos.mkdir(os.environ['TRITON_CACHE_DIR'] + f'/r{rank}')"},
        "The second raised FileExistsError",
    ),
    "no_step": ({"steps": "0"}, "No optimizer step"),
    "no_process_group": ({"start": "", "wrap": "model = fast(net)"}, "no process group"),
    "not_finite_in_both": ({"forward": "x = x * float('nan')"}, "not finite"),
    "sharded_by_hand": (
        {"wrap": "model = fast(net)", "seed": "", "data": "dist.all_reduce(x)"},
        "cuts itself",
    ),
}


@pytest.mark.parametrize("kind", INCONCLUSIVE)
def test_what_cannot_be_judged_is_not_accused(kind, tmp_path, monkeypatch):
    if kind == "runs_only_once":  # A cache is the one folder that outlasts a run.
        (tmp_path / "cache").mkdir()
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    parts, cause = INCONCLUSIVE[kind]
    result = check(write(tmp_path, **parts))
    assert result.verdict == "inconclusive" and cause in result.reason, repr(result)


def test_breaks_and_recompiles_point_at_the_users_lines(tmp_path):
    path = write(tmp_path, forward="print('here')", data="x = x[: 8 - step % 4]")
    result = check(path)
    line = 1 + path.read_text().splitlines().index("        print('here')")
    assert result.verdict == "pass", repr(result)
    assert [found.where.rpartition("/")[2] for found in result.ranks[0].breaks] == [
        f"train.py:{line}"
    ]
    assert {found.step for found in result.ranks[0].recompiles} == {2}
    assert f"train.py:{line}" in repr(result)
    assert result.ranks[0].nesting == "DistributedDataParallel(OptimizedModule(Net))"


FRAMEWORKS = {
    "lightning": """
        import lightning as L
        class Task(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = fast(net)
            def training_step(self, batch):
                return loss_of(self.net)
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        L.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", accumulate_grad_batches=2, logger=False,
            gradient_clip_val=0.5, enable_checkpointing=False,
        ).fit(Task(), torch.utils.data.DataLoader(range(100)))
    """,
    "accelerate": """
        from accelerate import Accelerator
        options = dict(dynamo_backend="aot_eager", gradient_accumulation_steps=2)
        accelerator = Accelerator(cpu=True, **options)
        model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
        while True:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model))
                optimizer.step()
                optimizer.zero_grad()
    """,
    "trainer": """
        from transformers import Trainer, TrainingArguments
        class Task(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = net
            def forward(self, x, labels):
                return (F.cross_entropy(self.net(x), labels),)
        rows = [dict(x=torch.randn(16), labels=index % 4) for index in range(200)]
        options = TrainingArguments(
            "out", use_cpu=True, ddp_backend="gloo", torch_compile_backend="aot_eager", report_to=[]
        )
        Trainer(Task(), options, train_dataset=rows).train()
    """,
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_frameworks_script(framework, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = check(write(tmp_path, start="", wrap=FRAMEWORKS[framework]))
    assert (result.verdict, result.steps, result.warnings) == ("pass", 3, []), repr(result)
    assert "DistributedDataParallel" in result.ranks[0].nesting
    names = {
        row.name.removeprefix("net.").split(".")[0] for row in result.worst if row.kind != "output"
    }
    assert {"loss"} < names <= {"loss", "first", "last"}
