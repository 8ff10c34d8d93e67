"""advise, run on real scripts: its printed patch, applied to the script, makes `check` pass."""

import json
import re
import subprocess
import sys
import time

import pytest

from compile_cookbook import UsageError
from compile_cookbook.advise.run import Options, advise
from compile_cookbook.commands import check as command
from compile_cookbook.core.formats.advice import Candidate
from compile_cookbook.report.advice import Advice
from compile_cookbook.script.request import ScriptRequest
from snippets import example
from user_scripts import check, write

pytestmark = pytest.mark.slow

BLOCKS = {
    "layers": """
        class Block(nn.Linear):
            def forward(self, x):
                return x + super().forward(x).tanh()
        self.body = nn.Sequential(nn.Linear(32, 32), *(Block(32, 32) for _ in range(3)))
    """,
    "forward": "x = self.body(x)",
}
FSDP2 = """
    from torch.distributed.fsdp import fully_shard
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*net.body[1:], net]:
        fully_shard(module, mesh=mesh)
    model = net
"""


def advice_for(path, only=None, budget=600, **options):
    options = {"world_size": 2, "steps": 2, "backend": "aot_eager"} | options
    return advise(ScriptRequest.of(path, [], **options), Options(only and Candidate(only), budget))


def follow(advice, path):
    """Apply the patch as a reader would, from the printed text, and check the script."""
    (patch,) = re.findall(r"^--- .*?\n(?=\n)", repr(advice), re.DOTALL | re.MULTILINE)
    assert "backend" not in "".join(re.findall(r"(?m)^\+.*", patch))
    subprocess.run(["patch", "-p0"], input=patch, text=True, check=True, capture_output=True)
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("TORCH_BISECT_BACKEND", "aot_eager")
        result = check(path, steps=2, quick=True)
    assert result.verdict == "pass" and not result.warnings, repr(result)
    return result


def row_of(advice, candidate):
    return next(row for row in advice.orders if row.candidate == candidate)


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_ddp_with_files_of_its_own(tmp_path):
    loop = """
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        open("kept.txt", "w").write("overwritten"), open("new.txt", "w").close()
    """
    path = write(tmp_path, **BLOCKS, wrap="if rank >= 0: model = DDP(net)", loop=loop, steps="30")
    (tmp_path / "kept.txt").write_text("mine")
    source = path.read_text()
    advice = advice_for(path, out=tmp_path / "out")
    assert (advice.stack, advice.blocks) == ("DDP", "3 × Block")
    whole, blocks = advice.orders[:2]
    assert [(row.verdict, row.ranks[0].graphs) for row in (whole, blocks)] == [("pass", 1)] * 2
    assert whole.ranks[0].compiled_share == 1 > blocks.ranks[0].compiled_share
    assert all(len(row.ratios) == 22 and row.first_step for row in (whole, blocks))
    assert whole.breakdown.compiled > 0 == advice.eager.breakdown.compiled
    assert " net = Net()\n+net.compile()\n" in whole.patch
    assert (path.read_text(), (tmp_path / "kept.txt").read_text()) == (source, "mine")
    assert not (tmp_path / "new.txt").exists() and "train.py" not in advice.files.spared
    stored = tmp_path / "out/advise.train.py.json"
    assert json.loads(stored.read_text())["advised"] == advice.advised
    assert repr(Advice.load(stored)) == repr(advice)
    assert stored.with_suffix(".html").read_text().count("<svg") == 2
    follow(advice, path)


def test_fsdp2_gets_its_blocks_from_check_and_from_advise(tmp_path):
    path = write(tmp_path, **BLOCKS, wrap=FSDP2, steps="6")
    result = check(path, steps=2, quick=True)
    assert result.verdict == "not_compiled"
    assert "for block in list(model.body)[1:4]: block.compile()" in result.fix
    advice = advice_for(path)
    assert (advice.stack, advice.advised) == ("FSDP2", "each block, in place")
    assert "too few optimizer steps" in repr(advice) and "is not known" in str(advice)
    follow(advice, path)


@pytest.mark.parametrize(
    ("name", "stack", "only", "added"),
    [
        ("tensor_parallel", "tensor parallelism", "model", "model.compile()"),
        ("lightning", "Lightning", "model", ".compile()"),
        ("accelerate", "Accelerate", "model", "model.compile()"),
        ("deepspeed", "DeepSpeed", "framework", "engine.compile()"),
    ],
)
def test_a_stacks_example_with_its_compile_taken_out(name, stack, only, added, tmp_path):
    source, count = re.subn(r"(?m)^( +)[\w.]+\.compile\(.*", r"\1pass", example(name).read_text())
    assert count == 1
    (path := tmp_path / "train.py").write_text(source)
    advice = advice_for(path, only, device="cpu")
    assert advice.stack == stack and advice.best and added in advice.best.patch, repr(advice)
    assert not any(row.seconds or row.first_step or row.peak_bytes for row in advice.orders)
    assert "Nothing was timed" in repr(advice) and "First step" not in repr(advice)
    assert ("switch of its own" in repr(advice)) == (name in ("accelerate", "deepspeed"))


def test_zero_with_two_parameter_groups_takes_one_step_for_each_backward_pass(tmp_path):
    wrap = """
        import deepspeed
        groups = [{"params": list(layer.parameters())} for layer in (net.first, net.last)]
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 1}}
        model, *_ = deepspeed.initialize(
            model=net, optimizer=torch.optim.AdamW(groups), config=config
        )
    """
    loop = "model.backward(loss_of(model))\nmodel.step()"
    path = write(tmp_path, wrap=wrap, optimizer="", loop=loop, steps="20")
    advice = advice_for(path, "model")
    assert len(advice.eager.seconds) == 20 - 8, repr(advice)


def test_a_job_that_waits_for_its_loaders_workers_is_told_so(tmp_path):
    wrap = """
        model = DDP(net)
        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 10_000
            def __getitem__(self, index):
                time.sleep(0.2)
                return torch.randn(16)
        batches = iter(torch.utils.data.DataLoader(Slow(), num_workers=2, prefetch_factor=8))
    """
    path = write(tmp_path, wrap=wrap, data="x = x + next(batches)", steps="24")
    advice = advice_for(path, "model")
    assert advice.finding == "waits for data" and "compile cannot help" in str(advice), repr(advice)
    assert advice.best.breakdown.share("data") > 0.5  # The workers ran on while it compiled.


def test_changing_shapes_lead_to_dynamic_shapes_in_the_scripts_own_call(tmp_path):
    wrap = "model = DDP(torch.compile(net, dynamic=False))"
    path = write(tmp_path, wrap=wrap, data="x = x[: 3 + step % 4]")
    advice = advice_for(path, device="cpu", steps=4)
    own, dynamic = row_of(advice, "as-written"), row_of(advice, "dynamic")
    assert (len(own.ranks[0].recompiles), dynamic.ranks[0].recompiles) == (3, [])
    assert advice.best is dynamic and "torch.compile(net, dynamic=True)" in dynamic.patch
    assert "no graph break" in advice.not_tried["fullgraph"]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_plain_attention_is_tried_for_a_transformers_model_that_trains_on_cpus(device, tmp_path):
    (path := tmp_path / "train.py").write_text(
        "import torch\n"
        "from compile_cookbook.workloads.llama import llama\n"
        "torch.manual_seed(0)\n"
        "model = llama(depth=1).model()\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "for _ in range(16):\n"
        "    tokens = torch.randint(256, (2, 8))\n"
        "    model(tokens, labels=tokens).loss.backward()\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()\n"
    )
    if device:
        assert "CPUs" in advice_for(path, world_size=1, device=device).not_tried["attention"]
    else:
        row = row_of(advice_for(path, "attention", world_size=1), "attention")
        assert row.trains_correctly and row.seconds
        assert '+model.set_attn_implementation("eager")\n' in row.patch


def test_a_break_is_listed_at_its_line_in_the_unpatched_script(tmp_path):
    wrap = """
        def note(module, inputs, output):
            module.largest = output.max().item()
        net.first.register_forward_hook(note)
        model = DDP(net)
    """
    path = write(tmp_path, wrap=wrap)
    line = 1 + path.read_text().partition(".item()")[0].count("\n")
    advice = advice_for(path, "fullgraph", device="cpu")
    assert {found.where for found in advice.orders[0].ranks[0].breaks} == {f"train.py:{line}"}
    assert advice.best.ranks[0].breaks == [] and "net.compile(fullgraph=True)" in advice.best.patch


def test_a_patch_that_breaks_the_single_process_run_is_not_advised(tmp_path):
    (path := tmp_path / "train.py").write_text(
        "import os, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def compile(self):\n"
        "        assert 'RANK' in os.environ, 'only under a launcher'\n"
        "        super().compile()\n"
        "torch.manual_seed(0)\n"
        "model = Net(4, 4)\n"
        "if 'RANK' in os.environ:\n"
        "    torch.distributed.init_process_group('gloo')\n"
        "    model = torch.nn.parallel.DistributedDataParallel(model)\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "for _ in range(3):\n"
        "    model(torch.randn(8, 4)).square().mean().backward()\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()\n"
    )
    assert subprocess.run([sys.executable, path]).returncode == 0
    advice = advice_for(path, "model", device="cpu")
    assert advice.best is None and "no longer runs in one process" in repr(advice)
    assert command._status(advice, refused=()) == (1, False)


def test_nothing_is_advised_that_does_not_pass(tmp_path):
    forward = "x = x * (1 + torch.compiler.is_compiling())"
    wrap = "net.compile(backend='eager')\nmodel = (lambda: DDP(net))()"
    advice = advice_for(write(tmp_path, forward=forward, wrap=wrap, steps="3"), device="cpu")
    assert [row.name for row in advice.orders][:2] == ["as written", "the model, in place"]
    assert {row.verdict for row in advice.orders} == {"mismatch"}
    assert advice.advised is None and "---" not in repr(advice)
    assert command._status(advice, refused=()) == (1, False)


def test_the_budget_ends_a_run_that_would_take_longer(tmp_path):
    wrap = "model = DDP(net)\nif net._compiled_call_impl: time.sleep(500)"
    started = time.monotonic()
    advice = advice_for(write(tmp_path, wrap=wrap), device="cpu", budget=30)
    assert time.monotonic() - started < 400
    assert advice.out_of_time and advice.not_tried["model"] == "the time budget ran out"
    assert command._status(advice, refused=()) == (3, False)


def test_a_candidate_that_has_no_place_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="no list of two or more modules"):
        advice_for(write(tmp_path, wrap="model = DDP(net)"), "blocks")


def test_a_script_that_fails_without_compile_gets_checks_report(tmp_path):
    result = advice_for(write(tmp_path, wrap="raise KeyError('no such data set')"))
    assert result.verdict == "error" and "no such data set" in result.reason
