import os
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from leftovers import MARK, marked_processes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]


def _marked_env(tmp_path_factory):
    """An environment whose processes can all be found, with a temporary directory of its own."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    env = {"TORCHINDUCTOR_CACHE_DIR": default_cache_dir(), **os.environ}
    env |= {MARK: uuid.uuid4().hex, "TMPDIR": str(tmp_path_factory.mktemp("t"))}
    env["PYTHONPATH"] = str(Path(__file__).parent)
    env["CUDA_VISIBLE_DEVICES"] = ""
    yield env
    for process in marked_processes(env):
        process.kill()


marked_env = pytest.fixture(_marked_env, name="marked_env")
module_marked_env = pytest.fixture(_marked_env, name="module_marked_env", scope="module")
