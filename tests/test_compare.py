"""`compare` says whether two launch lines train alike."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from compile_cookbook import Result, compare_lines
from compile_cookbook.cli import main
from loader_scripts import write

SCRIPT = {
    "loader": "D.DataLoader(dataset, 16 // parts, sampler=sampler)",
    "dataset": "parts = 1 if 'tp' in sys.argv else world",
    "sampler": "D.DistributedSampler(dataset, parts, rank % parts, seed='seed' in sys.argv)",
    "net": "nn.Sequential(nn.Linear(16, 32), nn.ReLU() if 'relu' in sys.argv else nn.GELU(), "
    "nn.Linear(32, 4), nn.Dropout(0.2 * sys.argv.count('dropout')))",
    "wrap": """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel as tp
        model = net
        if "other" in sys.argv:
            nn.init.normal_(net[0].weight)
        if "tp" in sys.argv:
            plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
            tp.parallelize_module(net, init_device_mesh("cpu", (world,)), plan)
        elif "fsdp" in sys.argv:
            fully_shard(net)
        elif "alone" not in sys.argv:
            model = DDP(net)
        net.compile(backend="eager")
    """,
    "optimizer": "torch.optim.AdamW(model.parameters(), 2e-2 if 'fast' in sys.argv else 1e-2, "
    "weight_decay=0.011 if 'decay' in sys.argv else 0.01)",
    "loss": """
        x = x.lerp(x[torch.randperm(len(x))], 0.5) if "mixup" in sys.argv else x
        loss = F.cross_entropy(model(x), y) * (1.008 if "larger" in sys.argv else 1)
    """,
}
TRAINER = Path(__file__).parents[1] / "docs/sessions/smoothed_trainer.py"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path, **SCRIPT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "verdict", "pattern"),
    [
        ("fsdp", "tp other", "pass", "took line A's after step 1"),
        ("dropout", "dropout tp", "pass", "dropout held equal"),
        ("dropout", "dropout dropout", "mismatch", "dropout rates are 0.2, and line B's are 0.4"),
        ("", "fsdp relu", "mismatch", "first output that differs is that of the module 1"),
        ("", "fsdp fast", "mismatch", "updates are 2 times"),
        ("", "decay", "mismatch", "weight_decay=0.01 in line A, and 0.011|updates differ"),
        ("", "larger", "mismatch", r"gradients (are 1.01 times|differ by 0.8%)"),
        ("", "mixup", "inconclusive", "Only line B uses that"),
        ("", "alone", "mismatch", "ranks of line B no longer agree"),
        ("", "seed", "inconclusive", "read different data"),
    ],
)
def test_two_lines_of_one_script(script, first, second, verdict, pattern):
    result = compare_lines(f"train.py {first}", f"train.py {second}")
    print(repr(result))
    assert result.verdict == verdict and re.search(pattern, repr(result))


@pytest.mark.slow
def test_the_command_compares_other_numbers_of_ranks_and_writes_its_reports(script):
    one = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0 python train.py"
    options = ["--world-size", "4", "--out", "out", "--json", "a.json", "--junit", "a.xml"]
    done = CliRunner().invoke(main.commands["compare"], [*options, "train.py fsdp", one])
    assert done.exit_code == 0, done.output
    assert "on 4 ranks" in done.output and "on 1 rank" in done.output
    assert json.loads(Path("a.json").read_text())["verdict"] == "pass"
    assert "Gradients agree" in Path("a.xml").read_text()
    (page,) = Path("out").glob("*.html")
    assert "Updates agree" in page.read_text() and Result.load("a.json").steps == 4


@pytest.mark.slow
def test_a_line_that_fails_is_named(script):
    script.with_name("broken.py").write_text("raise ValueError('no such option')")
    result = compare_lines("train.py", "broken.py")
    assert result.verdict == "error" and "In line B" in result.reason


@pytest.mark.slow
@pytest.mark.parametrize(("fixed", "verdict"), [("", "mismatch"), ("--fixed", "pass")])
def test_accumulation_against_one_large_batch(fixed, verdict):
    lines = (f"{TRAINER} --batch {b} --accumulate {a} {fixed}" for b, a in [(2, 4), (8, 1)])
    result = compare_lines(*lines)
    print(repr(result))
    assert result.verdict == verdict


@pytest.mark.parametrize(
    ("line", "words"),
    [("", "empty"), ("gone.py", "cannot be read"), ("train.py 'open", "cannot be split")],
)
def test_a_bad_line_is_refused_before_anything_runs(script, line, words):
    done = CliRunner().invoke(main.commands["compare"], ["train.py", line])
    assert done.exit_code == 2 and words in done.output
