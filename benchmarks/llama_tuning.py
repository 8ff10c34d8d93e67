"""The Llama under DDP on an emulated 1 Gbit link: each setting, and the cost of the link."""

import argparse
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from common import publish_timing
from compile_cookbook import Cookbook, Job

# Fixed before any tuning, so that the all-reduce takes about half as long as the compute.
BLOCKS, BATCH_SIZE = 8, 28


@dataclass(frozen=True)
class Setup:
    compiled: Literal["model", "blocks", "step", None] = "model"
    optimize_ddp: bool | str = True
    buckets: tuple[float, ...] = ()  # In MiB. The last size repeats.
    bucket_view: bool = False
    optimizer: Literal["foreach", "fused", "compiled"] = "foreach"
    loss_inside: bool = False
    cpp_wrapper: bool = False
    attention: Literal["sdpa", "eager"] = "sdpa"  # transformers' `attn_implementation`.
    all_reduce: Literal["all", "all but the last", "none", "no DDP"] = "all"


TUNED = Setup(
    buckets=(1,), bucket_view=True, optimizer="fused", loss_inside=True, attention="eager"
)
# A name's first word is its family.
CANDIDATES = {
    "eager": Setup(compiled=None),
    "recipe": Setup(),
    "eager tuned": replace(TUNED, compiled=None),
    "eager tuned, cap 0.25": replace(TUNED, compiled=None, buckets=(0.25,)),
    "recipe tuned": TUNED,
    "recipe tuned, cap 0.5": replace(TUNED, buckets=(0.5,)),
    "recipe tuned, caps 1 then 0.25": replace(TUNED, buckets=(1, 0.25)),
    "recipe tuned, compiled optimizer": replace(TUNED, optimizer="compiled"),
    "recipe tuned, cpp_wrapper": replace(TUNED, cpp_wrapper=True),
    "recipe tuned, per block": replace(TUNED, compiled="blocks"),
    "recipe tuned, python_reducer": replace(
        TUNED, compiled="step", optimize_ddp="python_reducer", bucket_view=False
    ),
    "off tuned": replace(TUNED, optimize_ddp=False),
    "off tuned, sdpa": replace(TUNED, optimize_ddp=False, attention="sdpa"),
    # Per block, because one graph of the whole model is slower, and would be an easier bound.
    "bound": replace(TUNED, compiled="blocks", all_reduce="no DDP"),
}
EXPERIMENTS = {
    "no_last_bucket": replace(TUNED, all_reduce="all but the last"),
    "no_all_reduce": replace(TUNED, all_reduce="none"),
}


def skip_buckets(every: bool, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    if not (every or bucket.is_last()):
        return allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def wrap(model: nn.Module, setup: Setup) -> nn.Module:
    if setup.all_reduce == "no DDP":
        return model
    sizes: dict[str, Any] = {"bucket_cap_mb": max(setup.buckets, default=None)}
    if setup.buckets and max(setup.buckets) < 1:  # Or DDPOptimizer refuses the cap.
        dist._DEFAULT_FIRST_BUCKET_BYTES = int(max(setup.buckets) * 2**20)
    if len(setup.buckets) > 1:
        sizes = {"bucket_cap_mb_list": list(setup.buckets)}
    view = setup.bucket_view
    wrapped = DDP(model, gradient_as_bucket_view=view, batched_grad_copy=view, **sizes)
    if setup.all_reduce != "all":
        wrapped.register_comm_hook(setup.all_reduce == "none", skip_buckets)
    return wrapped


def train(job: Job, setup: Setup) -> None:
    dist.init_process_group(job.dist_backend, timeout=job.timeout)
    plain: Any = job.model()
    plain.set_attn_implementation(setup.attention)
    for part in {"model": [plain], "blocks": job.blocks(plain)}.get(str(setup.compiled), []):
        part.compile(options={"cpp_wrapper": setup.cpp_wrapper})
    model, optimizer = wrap(plain, setup), job.optimizer(plain.parameters())
    if setup.optimizer == "fused":
        optimizer = torch.optim.AdamW(plain.parameters(), lr=optimizer.defaults["lr"], fused=True)
    update = torch.compile(optimizer.step, disable=setup.optimizer != "compiled")

    def forward_and_backward(inputs: Tensor, targets: Tensor) -> Any:
        if setup.loss_inside:
            loss = model(inputs, labels=targets, shift_labels=targets.contiguous()).loss
        else:
            loss = job.loss(model(inputs), targets)
        loss.backward()
        return loss

    torch._dynamo.config.compiled_autograd = setup.compiled == "step"
    step = torch.compile(forward_and_backward, disable=setup.compiled != "step")
    for batch in job.batches():
        loss = step(*batch)
        update()
        job.record(model, loss)
        optimizer.zero_grad()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    # glibc keeps freed memory, so that no variant pays for page faults in every step.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**32), MALLOC_MMAP_THRESHOLD_=str(2**25))
    book = Cookbook(
        "tuning",
        model="llama",
        depth=BLOCKS,
        batch_size=BATCH_SIZE,
        device="cpu",
        variant_backend="inductor",
        steps=2,
        rounds=parser.parse_args().rounds,
    )
    for name, setup in (CANDIDATES | EXPERIMENTS).items():
        ranks = 2 if setup.all_reduce == "all" else 1  # Ranks that skip an all-reduce cannot agree.
        how: dict[str, Any] = {"optimize_ddp": setup.optimize_ddp, "world_size": ranks}
        print(book.check(name, partial(train, setup=setup), recommended=False, **how), flush=True)
    publish_timing(book.time("llama", list(CANDIDATES), bound="bound", cold=False))
    for name in EXPERIMENTS:
        timing = book.time(name, ["recipe tuned"], bound=name, cold=False)
        publish_timing(replace(timing, recipe="causes"))


if __name__ == "__main__":
    main()
