"""Recording a real run once, and judging copies of it that have a fault planted in them."""

from dataclasses import dataclass, replace

from compile_cookbook.check.asking import CauseSearch, Check
from compile_cookbook.check.baselines.one_process import OneProcessBaseline
from compile_cookbook.check.engine import run_check
from compile_cookbook.check.result import with_findings
from compile_cookbook.check.runs import Runs
from compile_cookbook.core.recording import Recording, TensorRecord, in_memory
from compile_cookbook.core.settings import Settings
from compile_cookbook.launch.client import Launcher
from compile_cookbook.recipe import check as recipe_check
from compile_cookbook.recipe.request import RecipeRequest
from compile_cookbook.recipe.runs import RecipeRuns
from compile_cookbook.workloads.plan import Loop, Plan
from training import train


def recipe_launcher(**options):
    """It shares its agent with the checks of recipes."""
    return Launcher(preload=[recipe_check.__name__], **options)


class RecordedRuns(Runs):
    def __init__(self, scratch, compiled, eager):
        super().__init__(scratch)
        self._recordings = {True: compiled, False: eager}

    def _launch(self, spec, store, followed):
        return self._recordings[spec.compiled]


@dataclass(frozen=True)
class Recorded:
    request: RecipeRequest
    plan: Plan
    compiled_run: Recording
    eager_run: Recording

    def judge(self, change=lambda step, number, rank: step):
        """`change` returns what the compiled run is to have recorded in place of each step."""
        steps = [
            [change(step, number, rank) for rank, step in enumerate(ranks)]
            for number, ranks in enumerate(self.compiled_run.steps, start=1)
        ]
        plan, compiled = self.plan, replace(self.compiled_run, steps=steps)
        check = Check(
            RecordedRuns(plan.scratch, compiled, self.eager_run),
            *recipe_check.main_runs(plan.settings.world_size),
            OneProcessBaseline(plan, lambda label, function: function(), {}),
            plan.settings.steps,
            timeout=0,
            cause_search=CauseSearch.NONE,
        )
        return with_findings(self.request.result("inconclusive", "", ""), run_check(check))

    def planted(self, name, edit, table="gradients", when=lambda number, rank: True):
        """`edit` returns the tensor to put in place of `name`. With no `edit`, it is left out."""

        def change(step, number, rank):
            if not when(number, rank):
                return step
            records = dict(getattr(step, table))
            if edit:
                values = in_memory({name: edit(records[name].values.load())})[name].values
                records[name] = TensorRecord(values, records[name].layout)
            else:
                del records[name]
            return replace(step, **{table: records})

        return self.judge(change)


def record(launcher, workload, steps=4, function=train, **settings):
    """The DDP loop on two CPU ranks. Its tensors last as long as `launcher`."""
    placed = Settings(
        device="cpu", dist_backend="gloo", backend="aot_eager", steps=steps, **settings
    )
    request = RecipeRequest("case", "tests", False, function, placed, workload, Loop())
    size = sum(parameter.numel() for parameter in workload.model().parameters())
    plan = replace(request.plan(launcher.scratch), model_size=size)
    runs = RecipeRuns(request, plan, launcher, 1, lambda status: None)
    return Recorded(request, plan, *map(runs.get, recipe_check.main_runs(placed.world_size)))
