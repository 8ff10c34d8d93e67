"""Finding the names that a piece of code uses and never defines."""

import json
import subprocess
import sys


def undefined_names(code):
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821"]
    done = subprocess.run(
        [*command, "--output-format=json", "-"], input=code, capture_output=True, text=True
    )
    found = json.loads(done.stdout)
    assert all(one["code"] == "F821" for one in found), (found, code)
    return {one["message"].split("`")[1] for one in found}
