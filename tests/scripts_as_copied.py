"""Running a script of examples/ with the command in its docstring, as a reader would."""

import ast
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from snippets import EXAMPLES, example

# torchrun's store listens on every interface, so the command gets a network of its own.
_ISOLATED = """
import os, sys
from compile_cookbook.launch import network
if not network.isolate():
    sys.exit(77)
os.execvp(sys.argv[1], sys.argv[1:])
"""


def command_of(name):
    docstring = ast.get_docstring(ast.parse(example(name).read_text()))
    lines = docstring.split("\n\n")[1].splitlines()
    return "\n".join(line for line in lines if "pip install" not in line)


def isolated(command, directory, env):
    env = env | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-Pc", _ISOLATED, *command]
    with tempfile.TemporaryDirectory() as short:  # The path of Ray's sockets may have 107 bytes.
        env |= {"RAY_TMPDIR": short}
        done = subprocess.run(
            command, cwd=directory, env=env, capture_output=True, text=True, timeout=600
        )
    if done.returncode == 77:
        pytest.skip("this machine allows no network namespace")
    return done


def launch(name, directory, env):
    """Returns what it printed. Its neighbours are there too, as in a clone."""
    shutil.copytree(EXAMPLES, directory, dirs_exist_ok=True)
    done = isolated(["bash", "-c", command_of(name)], directory, env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
