import shutil
from functools import cache

import pytest

from qi_server import Policy
from scripts.fastwam_recordings import COMMITTED, PARTS, PICKLE, restore
from scripts.recordings import draw_observation, read_cases
from tests.models.conftest import Checkpoint


class Recorded(Checkpoint):
    def __init__(self, name, folder, cache):
        self.folder, self.cache, self.cases = folder, cache, read_cases(COMMITTED / name)
        self.path = folder / PICKLE if "upstream" in name else folder
        self.case = self.cases[0]
        self.observation = draw_observation(self.case.outline, self.case.name)

    def load(self, **settings):
        # Listing all tasks lets one run of the text encoder serve the whole session.
        tasks = [case.outline.get("task") or case.outline["prompt"] for case in self.cases]
        settings = (
            {"cache_dir": self.cache, "tasks": [*tasks, "fold the towel"]} | self.case.settings | settings
        )
        return Policy.load(self.path, device="cpu", **settings)


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    return restore(COMMITTED / PARTS, tmp_path_factory.mktemp(PARTS))


@pytest.fixture(scope="session")
def restored(tmp_path_factory, parts):
    return cache(lambda name: restore(COMMITTED / name, tmp_path_factory.mktemp(name), parts))


@pytest.fixture
def recorded(restored, parts, tmp_path):
    """A copy that a test may alter, but for the frozen parts."""
    return lambda name: Recorded(
        name, shutil.copytree(restored(name), tmp_path / name, symlinks=True), parts.with_name("prompt-cache")
    )
