"""Lining up the optimizer steps that the ranks of one run recorded."""

from dataclasses import replace

from .recording import Step


def side_by_side(by_rank: list[list[Step]]) -> list[list[Step]]:
    """Return `[step][rank]`, for as many steps as every rank took.

    A rank may have an optimizer that the others lack, such as that of a probe on rank 0. Its
    extra steps would shift all later ones, so each is joined to a step that the ranks share.
    """
    fewest = min(map(len, by_rank))
    held = [{name for step in steps for name in step.before} for steps in by_rank]
    aligned = []
    for rank, steps in enumerate(by_rank):
        elsewhere = set[str]().union(*held[:rank], *held[rank + 1 :])
        aligned.append(_merge_extra_steps(steps, elsewhere) if len(steps) > fewest else steps)
    return [list(ranks) for ranks in zip(*aligned, strict=False)]


def _merge_extra_steps(steps: list[Step], elsewhere: set[str]) -> list[Step]:
    """Merge each step that updated only this rank's own parameters into a neighbouring step.

    `elsewhere` has the names of the parameters that the other ranks hold.
    """
    is_shared = [not elsewhere.isdisjoint(step.weights) for step in steps]
    shared = [step for step, keep in zip(steps, is_shared, strict=True) if keep]
    for index, extra in enumerate(steps):
        # The loop steps the extra optimizer either before the shared one or after it.
        partner = sum(is_shared[:index])
        if is_shared[0]:
            partner -= 1
        if not is_shared[index] and partner < len(shared):
            step = shared[partner]
            gradients = {name: extra.gradients[name] for name in extra.weights}
            before = {name: extra.before[name] for name in extra.weights}
            shared[partner] = replace(
                step,
                gradients={**step.gradients, **gradients},
                weights={**step.weights, **extra.weights},
                before={**step.before, **before},
                calls={**step.calls, **extra.calls},
            )
    return shared or steps
