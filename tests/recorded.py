"""Recording a real run once, and judging copies of it that have a fault planted in them."""

from dataclasses import dataclass, replace

from compile_cookbook.core.recording import Recording, TensorRecord, in_memory
from compile_cookbook.core.settings import Settings
from compile_cookbook.judge.decide import decide
from compile_cookbook.recipe import inquiry
from compile_cookbook.recipe.audit import audit
from compile_cookbook.recipe.check import Check
from compile_cookbook.recipe.runs import CONTROL, SUBJECT, Runs
from compile_cookbook.report.result import with_verdict
from compile_cookbook.workloads.plan import Loop, Plan
from training import train


@dataclass(frozen=True)
class Recorded:
    check: Check
    plan: Plan
    subject: Recording
    control: Recording

    def judge(self, change=lambda step, number, rank: step):
        """`change` returns what the subject is to have recorded in place of each step."""
        steps = [
            [change(step, number, rank) for rank, step in enumerate(ranks)]
            for number, ranks in enumerate(self.subject.steps, start=1)
        ]
        subject, audited = (
            replace(self.subject, steps=steps),
            audit(self.plan, steps, self.control.steps),
        )
        evidence = inquiry.evidence_from(self.plan, subject, self.control, audited)
        return with_verdict(
            self.check.result("inconclusive", "", ""), decide(evidence), evidence, 0
        )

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
    check = Check("case", "tests", False, function, placed, workload, Loop())
    size = sum(parameter.numel() for parameter in workload.model().parameters())
    plan = replace(check.plan(launcher.scratch), model_size=size)
    runs = Runs(check, launcher, 1, lambda status: None)
    return Recorded(check, plan, runs.record(plan, SUBJECT), runs.record(plan, CONTROL))
