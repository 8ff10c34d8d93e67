"""The process that starts ranks, watches them, and removes them when its client goes away.

It reads one launch directory per line on standard input. It must stay single-threaded and must
never touch CUDA or compile anything, because ranks are forked from it.
"""

import gc
import importlib
import json
import os
import select
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, start_processes

from ..core import torch_private
from ..core.results import Failure
from . import failures, scratch
from . import rank as rank_module
from .hosted_watch import HostedWatch
from .processes import adopt_orphans, is_alive, stop_descendants, wait_until
from .protocol import LaunchDirectory, Outcome, Request, python_code


class ClientGone(Exception):
    pass


def _start(directory: LaunchDirectory, request: Request) -> PContext:
    ranks, path = range(request.world_size), str(directory.path)
    if request.hosted:
        ranks, path = range(1), str(directory.launcher.path)
    program = () if request.fork else ("-Pc", python_code(rank_module.__name__))
    return start_processes(
        name="cookbook",
        entrypoint=rank_module.main if request.fork else sys.executable,
        args={rank: (*program, path, str(rank)) for rank in ranks},
        envs={rank: request.environment(rank, directory.path.name) for rank in ranks},
        logs_specs=DefaultLogsSpecs(log_dir=os.path.join(path, "elastic")),
        start_method="fork",
    )


def _stacks(directory: LaunchDirectory, ranks: dict[int, psutil.Process]) -> list[Failure]:
    running = [rank for rank, process in ranks.items() if is_alive(process)]
    for rank in running:
        with suppress(psutil.NoSuchProcess):
            ranks[rank].send_signal(rank_module.STACK_SIGNAL)
    wait_until(lambda: all(directory.text("stack", rank) for rank in running), 3.0)
    time.sleep(0.1)  # A stack is written line by line.
    stuck = [failures.stuck(directory, rank) for rank in running]
    return stuck + [
        Failure(rank, "had finished", "", "finished") for rank in ranks if rank not in running
    ]


class Agent:
    def __init__(self, client_pid: int, owner: str) -> None:
        self.client_pid, self.owner = client_pid, owner

    def _wait_for_input(self, seconds: float) -> str | None:
        # The pipe alone is not proof of life: a process that the client forked holds it open too.
        if os.getppid() != self.client_pid:
            raise ClientGone
        if not select.select([sys.stdin], [], [], seconds)[0]:
            return None
        if line := sys.stdin.readline():
            return line
        raise ClientGone

    def _watch(self, directory: LaunchDirectory, request: Request, context: PContext) -> Outcome:
        ranks = {rank: psutil.Process(pid) for rank, pid in context.pids().items()}
        if request.hosted:
            watch = HostedWatch(directory, request, ranks[0])
            return watch.outcome(lambda: self._wait_for_input(0.02))
        deadline = time.monotonic() + request.timeout
        while True:
            if failures.raised(directory, request.world_size):
                time.sleep(0.2)  # The rank that caused it may be about to report, or to die.
            gone = [r for r in ranks if not is_alive(ranks[r]) and not directory.has("value", r)]
            if gone:
                ended = context.wait(timeout=2, period=0.05)
                codes = {r: f.exitcode for r, f in ended.failures.items()} if ended else {}
                return Outcome(failures=[failures.death(directory, r, codes.get(r)) for r in gone])
            if raised := failures.raised(directory, request.world_size):
                return Outcome(failures=raised)
            if all(directory.has("value", rank) for rank in ranks):
                return Outcome()
            if time.monotonic() > deadline:
                return Outcome(timed_out=True, failures=_stacks(directory, ranks))
            self._wait_for_input(request.poll_seconds)

    def _launch(self, directory: LaunchDirectory) -> None:
        request = directory.get("request")
        context = _start(directory, request)
        try:
            outcome = self._watch(directory, request, context)
        finally:
            stop_descendants(psutil.Process())
            context.close()
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        directory.put("outcome", outcome)

    def serve(self) -> None:
        try:
            while True:
                if line := self._wait_for_input(0.2):
                    self._launch(LaunchDirectory(Path(json.loads(line))))
        except ClientGone:
            scratch.remove_all(self.owner)


def start(client_pid: str, owner: str, kind: str, *modules: str) -> None:
    adopt_orphans()
    if kind == "preload":
        gc.disable()
        torch_private.preload_compiler()
        for name in modules:
            importlib.import_module(name)
        gc.freeze()  # Or each rank's collector walks, and so copies, all that it inherited.
        gc.enable()
    Agent(int(client_pid), owner).serve()
    os._exit(0)
