"""`check -m` and `check --command`: jobs as they are really started."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from compile_cookbook import Result
from compile_cookbook.launch.frameworks import nodes
from leftovers import assert_nothing_left
from scripts_as_copied import isolated
from user_scripts import check, write

pytestmark = pytest.mark.slow

CASES = Path(__file__).with_name("cases")
CHECK = [Path(sys.executable).with_name("compile-cookbook"), "check", "--strict"]
TORCHRUN = "torchrun --standalone --nproc-per-node=2"


def run(folder, env, *arguments, before=()):
    command = [*before, *CHECK, "--json", "result.json", "--junit", "junit.xml", *arguments]
    done = isolated(command, folder, env)
    assert (folder / "result.json").exists(), done.stdout + done.stderr
    assert_nothing_left(env)
    return Result.load(folder / "result.json"), done.returncode


def test_a_module(monkeypatch):
    monkeypatch.chdir(CASES)
    result = check("trainer_package.train", module=True)
    assert (str(result), result.command[-2]) == ("trainer_package.train: pass", "-m"), repr(result)


def test_a_script_that_spawns_its_own_ranks_needs_no_option(tmp_path, marked_env):
    tried = "    torch.optim.SGD(Net().parameters()).step()  # It is still no rank.\n"
    source = (
        (CASES / "spawned.py").read_text().replace("    torch.multi", tried + "    torch.multi")
    )
    (tmp_path / "train.py").write_text(source)
    result, status = run(tmp_path, marked_env, "train.py")
    assert (status, result.world_size, result.compiled_graphs) == (0, 2, [1, 1]), repr(result)
    assert "starts its own ranks" in repr(result)
    suite = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == (str(1 + len(result.checklist)), "0")


SHELL = f"""
export PYTHONPATH=.
python -c 'open("vocabulary.txt", "w").write("new")'
rm -r out
{TORCHRUN} train.py
"""
WITH_WORKERS = """
    if __name__ == "__main__":
        rows = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        assert len(list(rows)) == 4 and open("vocabulary.txt").read() == "new"
    model = fast(net)
"""


def test_a_shell_script_with_a_fault_and_files_of_its_own(tmp_path, marked_env):
    write(tmp_path, wrap=WITH_WORKERS, seed="")
    (tmp_path / "job.sh").write_text(SHELL)
    (tmp_path / "out").mkdir()
    (tmp_path / "vocabulary.txt").write_text("old")
    result, status = run(tmp_path, marked_env, "--command", "bash", "job.sh")
    assert (status, result.verdict, result.world_size) == (1, "mismatch", 2), repr(result)
    assert "start-with-different" in result.troubleshooting
    assert result.files.spared == ["out", "vocabulary.txt"] and (tmp_path / "out").is_dir()
    assert (tmp_path / "vocabulary.txt").read_text() == "old"
    failed = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["job.sh", "job.sh: Replicas agree"]


@pytest.mark.parametrize(
    ("ending", "words"),
    [("assert not rank, 'no data'", "raised AssertionError: no data"), ("os.abort()", "signal 6")],
)
def test_a_ranks_failure_is_not_hidden_by_the_shell(ending, words, tmp_path, marked_env):
    write(tmp_path, loop=f"loss_of(model).backward()\noptimizer.step()\nif rank:\n    {ending}")
    result, _ = run(
        tmp_path, marked_env, "--command", "sh", "-c", f"{TORCHRUN} train.py 2>&1 | cat"
    )
    assert result.verdict == "error" and "rank 1" in result.reason, repr(result)
    assert words in result.reason


@pytest.mark.parametrize(
    ("line", "verdict", "words"),
    [
        ("echo no such queue; exit 3", "error", "exited with status 3, after: no such queue"),
        ("echo submitted", "inconclusive", "submitted"),
        ("sleep 1000 &", "timeout", "in the launcher"),
    ],
)
def test_a_command_that_starts_no_rank(line, verdict, words):
    result = check("sh", ["-c", line], command=True, timeout=2 if verdict == "timeout" else 120)
    assert result.verdict == verdict and words in repr(result), repr(result)


LIGHTNING_ON_GPUS = """
import lightning as L, torch

class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.compile(torch.nn.Linear(16, 4), backend="aot_eager")
    def training_step(self, batch):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

L.seed_everything(0)
trainer = L.Trainer(accelerator="gpu", devices=2, precision="bf16-mixed", logger=False)
trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(64, 16), batch_size=4))
"""


def test_lightnings_own_launcher_in_a_rehearsal(tmp_path, marked_env):
    (tmp_path / "train.py").write_text(LIGHTNING_ON_GPUS)
    result, status = run(tmp_path, marked_env, "--device=cpu", "--command", "python", "train.py")
    assert (result.verdict, result.world_size, result.precision) == ("pass", 2, "bf16"), repr(
        result
    )
    # The script wraps its network in torch.compile, so Lightning saves keys with a prefix.
    assert (status, [found.kind for found in result.warnings]) == (1, ["checkpoint_does_not_load"])


@pytest.mark.parametrize(
    ("example", "line"),
    [
        ("ray_train", "python train.py"),
        ("deepspeed", "deepspeed --num_gpus 2 train.py"),
        ("accelerate", "accelerate launch --multi_gpu --num_processes 2 train.py"),
    ],
)
def test_a_frameworks_launcher(example, line, root, tmp_path, marked_env):
    source = (root / "examples" / f"train_{example}.py").read_text()
    (tmp_path / "train.py").write_text(source.replace("compile(", 'compile(backend="eager", '))
    emulates_cuda = ["--device=cpu"] * (example == "accelerate")
    result, status = run(tmp_path, marked_env, *emulates_cuda, "--command", *line.split())
    assert (status, result.compiled_graphs.count(0), result.world_size) == (0, 0, 2), repr(result)


# The second node is behind a daemon that started earlier, as under Slurm, and so outside the
# check's namespaces and its tree of processes.
TWO_NODES = """
mount -t tmpfs none /run
ip netns add node1
ip link add eth0 type veth peer name eth0 netns node1
ip address add 192.0.2.1/24 dev eth0; ip -n node1 address add 192.0.2.2/24 dev eth0
for end in "" "-n node1"; do ip $end link set lo up; ip $end link set eth0 up; done
# The job can hand its work to the daemon only through a cache, which it really writes.
mkdir -p /run/queue/fxgraph
export GLOO_SOCKET_IFNAME=eth0 QUEUE=/run/queue TRITON_CACHE_DIR=/run/queue
ip netns exec node1 unshare --uts sh -c 'hostname node1
  until [ -e /run/done ]; do mv $QUEUE/job /run/running && sh /run/running; sleep 0.1; done' \\
  >/dev/null 2>&1 &
"$@" || true
touch /run/done
"""
SUBMIT = """
import subprocess
subprocess.run(shell=True, args='''
agent="torchrun --nnodes=2 --nproc-per-node=1 --master-addr=192.0.2.1 --master-port=29400"
second="rm notes; $agent --local-addr=192.0.2.2 --node-rank=1 train.py"
{ export -p; echo "sh -c '$second'"; } >$QUEUE/next
mv $QUEUE/next $QUEUE/job
$agent --local-addr=192.0.2.1 --node-rank=0 train.py
''')
"""


def test_two_nodes_with_a_shared_folder(tmp_path, marked_env):
    if why := nodes.obstacle():
        pytest.skip(why)
    saves = "torch.manual_seed(0)\ntorch.save(1, f'{rank}.pt')\nprint(os.uname().nodename)"
    write(tmp_path, seed=saves)
    (tmp_path / "submit.py").write_text(SUBMIT)
    for name in ("1.pt", "notes"):
        (tmp_path / name).write_text("old")
    unshare = [shutil.which("unshare"), "--user", "--map-root-user", "--net", "--mount"]
    marked_env["PATH"] += ":/usr/sbin:/sbin"
    arguments = "--out", "kept", "--command", "python", "submit.py"
    before = [*unshare, "sh", "-ec", TWO_NODES, "sh"]
    result, _ = run(tmp_path, marked_env, *arguments, before=before)
    assert (result.verdict, result.compiled_graphs) == ("pass", [1, 1]), repr(result)
    assert (result.files.protection, result.files.created) == ("landlock", ["0.pt"])
    assert (tmp_path / "1.pt").read_text() == (tmp_path / "notes").read_text() == "old"
    assert all("node1" in log.read_text() for log in tmp_path.glob("kept/logs/*as-written-rank1*"))
