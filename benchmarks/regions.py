"""Compiling the whole model or each block: under FSDP2, and under DDP as depth grows tenfold."""

import argparse
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from common import publish_timing, train
from compile_cookbook import Cookbook, Job
from compile_cookbook.workloads import small_transformer
from tuning import BATCH_SIZES, prepare


def sharded(job: Job, region: str) -> nn.Module:
    model, mesh = job.model(), init_device_mesh(job.device.type, (job.world_size,))
    for block in job.blocks(model):
        if region == "per block":
            block.compile(backend=job.backend)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    if region == "whole model":
        return torch.compile(model, backend=job.backend)  # type: ignore[return-value]
    return model


def fsdp2() -> None:
    book = Cookbook("regions", device="cpu", batch_size=BATCH_SIZES["small"], steps=2)
    regions = ["eager", "whole model", "per block"]
    for region in regions:
        function = partial(train, prepare=partial(sharded, region=region))
        print(book.check(region, function, recommended=region != "eager"), flush=True)
    publish_timing(book.time("fsdp2", regions))


def depth(blocks: int) -> None:
    workload = small_transformer(depth=blocks)
    book = Cookbook("regions", device="cpu", model=workload, steps=2, link_mbit=0, rounds=5)
    regions = {"whole model": False, "per block": True}
    for region, by_block in regions.items():
        print(book.check(region, partial(train, prepare=partial(prepare, blocks=by_block))))
    publish_timing(book.time(f"depth{blocks}", list(regions)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["fsdp2", "depth"])
    only = parser.parse_args().only
    if only != "depth":
        fsdp2()
    if only != "fsdp2":
        depth(2)
        depth(20)


if __name__ == "__main__":
    main()
