"""A pass covers all of a script's compiled code, and the result names what it could not cover."""

import re
import textwrap
from contextlib import chdir

import pytest

from compile_cookbook.core.formats.results import Note
from compile_cookbook.core.system.paths import portable
from coverage_cases import EPOCH, LOADER, MISMATCHES, NEGATED, SAVES, SAVING, STEP
from user_scripts import check, write

pytestmark = pytest.mark.slow


def run(folder, *, fault=False, world_size=2, options=None, **parts):
    path = write(folder, seed=f"torch.manual_seed(0)\nFAULT = {fault}", **parts)
    with chdir(folder):
        return check(path, **{"steps": None, "world_size": world_size} | (options or {}))


def line(result, question):
    return next(one for one in result.checklist if one.question == question)


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_fault_outside_the_first_gradients_is_found(name, tmp_path):
    parts, pattern = MISMATCHES[name]
    result = run(tmp_path, fault=True, **parts)
    assert result.verdict == "mismatch", repr(result)
    assert re.search(pattern, result.reason), repr(result)


@pytest.mark.parametrize("name", MISMATCHES)
def test_the_same_script_without_its_fault_passes(name, tmp_path):
    result = run(tmp_path, **MISMATCHES[name][0])
    assert (result.verdict, result.warnings) == ("pass", []), repr(result)


@pytest.mark.parametrize("fault", [True, False])
@pytest.mark.parametrize("way", SAVES)
def test_saved_keys_are_inspected(way, fault, tmp_path):
    saving = textwrap.indent(SAVING + SAVES[way], "    ")
    result = run(tmp_path, fault=fault, steps="5", loop=f"{STEP}if step == 4:\n{saving}")
    assert result.verdict == "pass", repr(result)
    assert line(result, "checkpoint_loads").status == ("warning" if fault else "ok"), repr(result)
    assert ["_orig_mod.first.weight" in found.message for found in result.warnings] == [
        True
    ] * fault


def test_a_graph_that_is_compiled_after_the_requested_steps_is_compared(tmp_path):
    growing = "x = x.repeat(min(1 + step, 6), 1)"
    parts = {"data": growing, "forward": NEGATED.format("len(x) > 40")}
    result = run(tmp_path, fault=True, options={"steps": 3}, **parts)
    assert (result.verdict, result.culprit.step) == ("mismatch", 6), repr(result)


def test_gradients_that_stay_zero_are_a_warning(tmp_path):
    result = run(
        tmp_path, layers="self.dead = nn.Linear(32, 32)", forward="x = x + 0 * self.dead(x)"
    )
    assert [found.kind for found in result.warnings] == ["gradients_not_tested"], repr(result)
    assert "4 of 6 parameters" in line(result, "matches_eager").text


def test_an_error_that_a_short_epoch_causes_is_not_the_scripts(tmp_path):
    counting = "seen = 0\n" + EPOCH + "    seen += 1\nassert seen == len(loader)"
    result = run(tmp_path, optimizer=LOADER.format(workers=0), loop=counting)
    assert result.verdict == "pass" and Note.EPOCHS_KEPT in result.note_kinds, repr(result)
    assert "saw no epoch end" in line(result, "matches_eager").text


def test_a_script_that_fails_later_without_compile_too_is_an_error(tmp_path):
    result = run(tmp_path, loop=STEP + "assert step < 7, 'too late'")
    assert (result.verdict, result.without_compile_too) == ("error", True), repr(result)


def test_a_long_evaluation_ends_the_comparison_and_is_named(tmp_path):
    result = run(
        tmp_path, loop=STEP + "if step == 6:\n    time.sleep(600)", options={"timeout": 50}
    )
    assert (result.verdict, result.steps) == ("pass", 7), repr(result)
    assert any("still at train.py:" in note for note in result.notes)


def test_a_job_that_may_upload_is_not_taken_to_its_save(tmp_path):
    result = run(tmp_path, options={"allow_network": True})
    assert (result.verdict, result.steps) == ("pass", 3), repr(result)


def test_calls_whose_inputs_differ_are_named_and_not_blamed(tmp_path):
    clock = "model.module(torch.rand(2, 16, generator=torch.Generator().manual_seed(os.getpid())))"
    clock = f"with torch.no_grad():\n    {clock}"
    result = run(tmp_path, steps="12", loop=STEP + clock)
    assert result.verdict == "pass", repr(result)
    assert "could not be compared" in line(result, "matches_eager").text


def test_a_scaled_loss_is_shown_unscaled_and_two_optimizers_share_a_compiled_pass(tmp_path):
    optimizers = """
        scaler = torch.amp.GradScaler("cpu")
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (net.first, net.last)]
    """
    loop = """
        scaler.scale(loss_of(model)).backward()
        [scaler.step(one) for one in optimizers], scaler.update(), net.zero_grad()
    """
    result = run(tmp_path, optimizer=optimizers, loop=loop, options={"steps": 3})
    assert result.verdict == "pass" and not result.ranks[0].uncompiled_steps, repr(result)
    assert 1 < result.ranks[0].losses[0] < 2


def test_lightning_validates_after_a_shortened_epoch(tmp_path):
    training = """
        import lightning
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = net
            def training_step(self, x):
                return self.net(x).square().mean()
            def validation_step(self, x):
                self.net(x)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        loaders = (torch.utils.data.DataLoader(torch.randn(4000, 16), batch_size=4) for _ in "tv")
        net.compile(backend="aot_eager")
        options = dict(logger=False, enable_progress_bar=False, num_sanity_val_steps=0)
        lightning.Trainer(accelerator="cpu", max_epochs=2, **options).fit(Module(), *loaders)
    """
    result = run(tmp_path, world_size=1, start="", wrap=training, optimizer="", steps="0")
    assert result.verdict == "pass", repr(result)
    assert "Net in eval mode" in line(result, "matches_eager").text
    assert "2 epoch ends" in line(result, "matches_eager").text
    assert line(result, "checkpoint_loads").status == "ok"


def test_zero_stage_3_in_bf16_gets_the_eager_runs_gradients(tmp_path):
    engine = """
        import deepspeed
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 3}}
        adam = torch.optim.AdamW(net.parameters(), lr=1e-2)
        config["bf16"] = {"enabled": True}
        model, *_ = deepspeed.initialize(model=net, optimizer=adam, config=config)
        model.compile(backend="inductor")
    """
    loop = "model.backward(loss_of(model))\nmodel.step()"
    parts = {"wrap": engine, "optimizer": "", "data": "x = x.bfloat16()", "loop": loop}
    result = run(tmp_path, options={"steps": 3}, **parts)
    assert result.verdict == "pass", repr(result)


def test_every_query_of_torch_cuda_answers_under_emulation(tmp_path):
    queries = """
        model = DDP(fast(net))
        # These build or launch real kernels, or hand out raw memory.
        real = ("graph", "cudart", "Graph", "pool", "Pool", "Storage", "Error", "GreenContext")
        failing = []
        for name in torch.cuda.__all__:
            value = getattr(torch.cuda, name)
            if callable(value) and not any(word in name for word in real):
                try:
                    value()
                except TypeError:  # It needs an argument.
                    pass
                except RuntimeError:
                    failing.append(name)
        assert not failing, " ".join(failing)
        with torch.cuda.StreamContext(torch.Stream(device="cuda")):
            torch.cuda.Stream.priority_range(), torch.cuda.default_generators[0].initial_seed()
        properties = torch.cuda.get_device_properties(0)
        print(properties.gcnArchName, properties.shared_memory_per_block)
    """
    result = run(tmp_path, wrap=queries, options={"device": "cpu", "steps": 1})
    assert result.verdict == "pass", repr(result)


def test_what_gloo_lacks_is_unsupported_and_not_an_error(tmp_path):
    loop = "dist.all_reduce(torch.ones(2), op=dist._make_nccl_premul_sum(2.0))\n" + STEP
    result = run(tmp_path, loop=loop, options={"device": "cpu"})
    assert result.verdict == "unsupported" and "gloo lacks" in result.reason, repr(result)


def test_a_guard_outside_the_working_directory_has_its_whole_path(tmp_path):
    parts = {
        "layers": "self.calls = 0",
        "forward": "self.calls += 1\nif self.calls > 1:\n    x = -x",
    }
    path = write(tmp_path, steps="4", **parts)
    with chdir("/usr"):
        reasons = [one.reason for one in check(path).ranks[0].recompiles]
    assert any(f"# {portable(str(path))}:" in reason for reason in reasons), reasons


def test_a_script_may_load_numpy_lazily(tmp_path):
    lazy = """
        import importlib.util, os, sys
        os.environ["SET_BEFORE_TORCH"] = "1"
        if "numpy" not in sys.modules:
            spec = importlib.util.find_spec("numpy")
            class Lazy(type(sys)):
                def __getattr__(self, name):
                    if not vars(self).setdefault("_is_loading", False):
                        self._is_loading = True
                        spec.loader.exec_module(self)
                    return object.__getattribute__(self, name)
            sys.modules["numpy"] = module = importlib.util.module_from_spec(spec)
            module.__class__ = Lazy
            module.byte
    """
    path = write(tmp_path)
    path.write_text(textwrap.dedent(lazy) + path.read_text())
    assert (result := check(path)).verdict == "pass", repr(result)


def test_cpu_kernels_that_do_not_build_do_not_fail_a_job_for_gpus(tmp_path):
    breaking = """
        from torch._inductor import config
        config.cpp.march = "no-such-processor"
        config.fx_graph_cache = False
        model = DDP(torch.compile(net))
    """
    result = run(tmp_path, wrap=breaking, options={"device": "cpu", "steps": 2})
    assert result.verdict == "pass" and Note.WITHOUT_INDUCTOR in result.note_kinds, repr(result)


def test_hybrid_sharding_is_emulated_as_one_node(tmp_path):
    wrap = """
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy
        hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "use_orig_params": True}
        model = FSDP(fast(net), device_id=rank, auto_wrap_policy=lambda **_: False, **hybrid)
    """
    result = run(tmp_path, wrap=wrap, options={"device": "cpu", "steps": 2})
    assert result.verdict == "pass" and result.ranks[0].held_share < 0.6, repr(result)


def test_a_calibration_that_runs_out_of_memory_says_so(tmp_path):
    loop = """
        if torch.overrides._get_current_function_mode_stack():
            raise torch.OutOfMemoryError("out of memory")
        with torch.autocast("cpu"):
            loss = loss_of(model)
        loss.backward(), optimizer.step(), optimizer.zero_grad()
    """
    forward = "x = x * 1.5 if torch.compiler.is_compiling() else x"
    result = run(tmp_path, forward=forward, loop=loop, options={"steps": 2})
    assert result.verdict == "inconclusive", repr(result)
    assert "out of memory" in result.reason and "seeded" not in result.reason


def test_sends_and_receives_count_where_the_backend_does_not_count_them(tmp_path):
    counting = """
        from compile_cookbook.core.torch_private import collectives_so_far
        model = DDP(fast(net))
        dist.ProcessGroup._get_sequence_number_for_group = lambda group: 0
        before = collectives_so_far()
        (dist.recv if rank else dist.send)(torch.zeros(2), 1 - rank)
        assert collectives_so_far() == before + 1
    """
    result = run(tmp_path, wrap=counting, options={"steps": 1})
    assert result.verdict == "pass", repr(result)
