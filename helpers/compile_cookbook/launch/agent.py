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
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, start_processes

from ..core import scratch, torch_private
from ..core.results import Failure
from . import failures
from . import rank as rank_module
from .command import CommandWatch
from .hosted_watch import HostedWatch
from .processes import adopt_orphans, die_with_parent, is_alive, stop_descendants, wait_until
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


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _stacks(directory: LaunchDirectory, ranks: dict[int, psutil.Process]) -> list[Failure]:
    running = [r for r in ranks if is_alive(ranks[r]) and not directory.has("value", r)]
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

        def peers(*failed: int) -> list[Failure]:
            others = {rank: process for rank, process in ranks.items() if rank not in failed}
            return _stacks(directory, others) if request.peer_stacks else []

        while True:
            if directory.has("stop"):  # A process has found that this run is no use.
                return Outcome()
            if failures.raised(directory, request.world_size):
                time.sleep(0.2)  # The rank that caused it may be about to report, or to die.
            gone = [r for r in ranks if not is_alive(ranks[r]) and not directory.has("value", r)]
            if gone:
                raised = failures.raised(directory, request.world_size) * request.peer_stacks
                others = raised + peers(*gone, *(failure.rank for failure in raised))
                ended = context.wait(timeout=2, period=0.05)  # This ends the others.
                codes = {r: f.exitcode for r, f in ended.failures.items()} if ended else {}
                deaths = [failures.death(directory, rank, codes.get(rank)) for rank in gone]
                return Outcome(failures=deaths + others)
            if raised := failures.raised(directory, request.world_size):
                return Outcome(failures=raised + peers(*(failure.rank for failure in raised)))
            if all(directory.has("value", rank) for rank in ranks):
                return Outcome()
            if time.monotonic() > deadline:
                return Outcome(timed_out=True, failures=_stacks(directory, ranks))
            self._wait_for_input(request.poll_seconds)

    def _run(self, directory: LaunchDirectory, request: Request) -> Outcome:
        if request.command:
            try:
                return CommandWatch(directory).outcome(lambda: self._wait_for_input(0.05))
            finally:
                stop_descendants(psutil.Process())
                _reap()
        context = _start(directory, request)
        try:
            return self._watch(directory, request, context)
        finally:
            stop_descendants(psutil.Process())
            context.close()
            _reap()

    def _run_in_sandbox(self, directory: LaunchDirectory, request: Request) -> Outcome:
        """In a child, because a process can never leave the sandbox again."""
        assert request.layer is not None
        agent = os.getpid()
        if (child := os.fork()) == 0:
            try:
                die_with_parent()
                adopt_orphans()
                request.layer.enter()
                directory.put("ending", Agent(agent, self.owner)._run(directory, request))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        try:
            while not os.waitpid(child, os.WNOHANG)[0]:
                self._wait_for_input(request.poll_seconds)
            self._wait_for_input(0)  # The child may have seen the client go first.
        finally:
            stop_descendants(psutil.Process())
            _reap()
        if directory.has("stop") and not directory.has("ending"):  # It could not be contained.
            return Outcome()
        return directory.get("ending")

    def _launch(self, directory: LaunchDirectory) -> None:
        request = directory.get("request")
        run = self._run_in_sandbox if request.layer else self._run
        directory.put("outcome", run(directory, request))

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
