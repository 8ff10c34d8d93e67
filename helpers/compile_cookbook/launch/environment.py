"""The environment variables that ranks inherit from the shell in which the check was started."""

import os
import re
import sys
from collections.abc import Mapping

# These variables tell a process that it is one task of a larger job. Lightning, Accelerate and
# DeepSpeed prefer them to the ones that torchrun sets, and torchrun reads its options from PET_*.
_OUTER_JOB = re.compile(
    r"SLURM_(?!TMPDIR|SUBMIT_DIR|CPUS_|MEM_)\w+"
    r"|(OMPI_COMM_WORLD|MV2_COMM_WORLD|PMIX?|PALS|JSM_NAMESPACE|TORCHELASTIC|PET)_(?!MCA_)\w+"
    r"|MPI_LOCAL\w+|LSB_(JOBID|DJOB_RANKFILE)"
    r"|((LOCAL|NODE|GROUP|ROLE|CROSS)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME"
    r"|MASTER_(ADDR|PORT)"
)


def outer_job_variables(environment: Mapping[str, str]) -> list[str]:
    """Return the names of the variables that a scheduler, a pod or another launcher has set."""
    return sorted(filter(_OUTER_JOB.fullmatch, environment))


def for_ranks(*, use_gpus: bool, remote: bool) -> dict[str, str]:
    """Return the environment for an agent and its ranks, without any outer job's variables."""
    left_out = {"PYTEST_CURRENT_TEST", *outer_job_variables(os.environ)}
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    environment |= {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    # Launchers and ninja must come from this Python environment, even if it was not activated.
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    # The paths are made absolute because an agent is reused after the working directory changes.
    if path := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    if not remote:  # Despite its name, this binds Ray to loopback on Linux too.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if not use_gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def first_gpus(count: int) -> str:
    """Return a value of CUDA_VISIBLE_DEVICES that keeps the first `count` visible GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return ",".join(name.strip() for name in visible.split(",")[:count])
