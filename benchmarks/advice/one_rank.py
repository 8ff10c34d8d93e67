"""One rank of a plain launch, which takes a few steps whenever run.py gives it a turn.

It shares no timing code with `advise`. Usage: one_rank.py SOCKET EMULATED [-m] SCRIPT [ARG]...
"""

import os
import runpy
import socket
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from compile_cookbook.instrument import cuda_emulation

WARM_UP_STEPS, STEPS_IN_A_TURN = 8, 4


class Turns:
    def __init__(self, descriptor: int) -> None:
        self._channel = socket.socket(fileno=descriptor).makefile("rw", buffering=1)
        self._steps, self._started = 0, 0.0

    @torch.compiler.disable
    def after_step(self, *_: object) -> None:
        self._steps += 1
        if self._steps >= WARM_UP_STEPS and self._steps % STEPS_IN_A_TURN == 0:
            # A program may replace `print` with one that is silent on all ranks but the first.
            self._channel.write(f"{(time.perf_counter() - self._started) / STEPS_IN_A_TURN}\n")
            self._channel.flush()
            if not self._channel.readline():
                os._exit(0)
            self._started = time.perf_counter()


def main() -> None:
    descriptor, emulated, *line = sys.argv[1:]
    if emulated == "True":
        cuda_emulation.install(int(os.environ["WORLD_SIZE"]))
    register_optimizer_step_post_hook(Turns(int(descriptor)).after_step)
    if line[0] == "-m":
        sys.argv, sys.path[0] = line[1:], os.getcwd()
        runpy.run_module(line[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = line, os.getcwd()
        runpy.run_path(os.path.abspath(line[0]), run_name="__main__")


if __name__ == "__main__":
    main()
