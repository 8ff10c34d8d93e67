"""A check sends nothing, and neither Ray's page nor its example asks a cloud metadata address."""

import json
import sys
from pathlib import Path

import pytest

from compile_cookbook.core.formats.results import Network
from scripts_as_copied import isolated
from servers import serving
from snippets import EXAMPLES
from user_scripts import check, write

pytestmark = pytest.mark.slow

UPLOADS = Path(__file__).with_name("cases") / "safety/uploads_and_resumes.py"


@pytest.mark.parametrize(("arguments", "verdict"), [([], "mismatch"), (["--fixed"], "pass")])
def test_a_script_that_uploads_gets_its_verdict(arguments, verdict, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving() as server:
        result = check(UPLOADS, [server.url, *arguments], world_size=1)
    assert (result.verdict, result.warnings, server.seen) == (verdict, [], []), repr(result)
    assert result.network.stopped == [f"POST to 127.0.0.1:{server.server_port}"]


def test_a_script_that_needs_an_answer_is_told_about_the_option(tmp_path):
    asks = "import requests\nassert len(requests.post(sys.argv[1]).content) > 100"
    script = write(tmp_path, seed=asks)
    with serving() as server:
        result = check(script, [server.url], world_size=1)
        assert result.verdict == "inconclusive" and "--allow-network" in result.reason
        assert "AssertionError" in result.reason and server.seen == []
        result = check(script, [server.url], world_size=1, allow_network=True)
    assert (result.verdict, result.network, len(server.seen)) == ("pass", Network(True), 2)


def test_a_fault_under_compile_is_not_put_down_to_a_stopped_upload(tmp_path):
    uploads = "import requests\nrequests.post(sys.argv[1])"
    script = write(tmp_path, seed=uploads, forward="assert not torch.compiler.is_compiling()")
    script.write_text(script.read_text().replace("**options)", "fullgraph=True)"))
    with serving() as server:
        result = check(script, [server.url], world_size=1)
    assert (result.verdict, result.without_compile_too) == ("error", False), repr(result)


# In every Python process, this takes the place of requests.get, and sends nothing.
MOCK = """
import json, os
from compile_cookbook.core.system.imports import when_imported

def replace(requests):
    def get(url, **options):
        with open(os.environ["ASKED"], "a") as file:
            print(json.dumps(url), file=file)
        raise requests.exceptions.ConnectionError(url)
    requests.get = get

when_imported("requests", replace)
"""
PLAIN_RAY = """
import os, time, ray
ray.init("local", num_cpus=1, include_dashboard=False)
for _ in range(100):
    time.sleep(0.1 * (not os.path.exists(os.environ["ASKED"])))
ray.shutdown()
"""
COOKBOOK = str(Path(sys.executable).with_name("compile-cookbook"))
RAY_LINES = {
    "plain Ray, which shows that the mock works": ["python", "plain.py"],
    "the example": ["python", "train.py"],
    "check": [COOKBOOK, "check", "--command", "python", "plain.py"],
    "the page": [COOKBOOK, "run", "ray_train", "--only=compile_then_prepare", "-pbackend", "eager"],
}


@pytest.mark.parametrize("name", RAY_LINES)
def test_ray_asks_no_metadata_address(name, tmp_path, marked_env):
    for folder in ("mock", "cache"):
        (tmp_path / folder).mkdir()
    (tmp_path / "mock/sitecustomize.py").write_text(MOCK)
    (tmp_path / "plain.py").write_text(PLAIN_RAY)
    example = (EXAMPLES / "train_ray_train.py").read_text()
    (tmp_path / "train.py").write_text(example.replace("compile(", 'compile(backend="eager"'))
    # A compile cache is the one place where a checked job's writes stay.
    asked = tmp_path / "cache/asked"
    marked_env |= {"PYTHONPATH": str(tmp_path / "mock"), "TRITON_CACHE_DIR": str(asked.parent)}
    marked_env |= {"ASKED": str(asked), "RAY_USAGE_STATS_ENABLED": "0"}
    done = isolated(RAY_LINES[name], tmp_path, marked_env)
    assert done.returncode == (3 if name == "check" else 0), done.stdout + done.stderr
    urls = list(map(json.loads, asked.read_text().splitlines())) if asked.exists() else []
    assert any("metadata" in url for url in urls) == name.startswith("plain"), urls
