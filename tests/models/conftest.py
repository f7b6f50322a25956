import json
import shutil
from contextlib import contextmanager
from functools import cache

import pytest
from safetensors.torch import load_file, save_file

from qi_server import Policy
from scripts.recordings import COMMITTED, WEIGHTS, draw_observation, read_cases, restore_checkpoint


class Checkpoint:
    """A recorded checkpoint that a test may alter, with the observation and actions of its first case."""

    def __init__(self, name, folder):
        self.folder, self.cache = folder, folder.with_name("cache")
        self.case = read_cases(COMMITTED / name)[0]
        self.observation = draw_observation(self.case.outline, self.case.name)

    def load(self, **settings):
        return Policy.load(self.folder, device="cpu", cache_dir=self.cache, **self.case.settings | settings)

    def actions(self, **settings):
        return self.load(**settings).infer(self.observation)["actions"]

    @contextmanager
    def json(self, name):
        content = json.loads((self.folder / name).read_text())
        yield content
        (self.folder / name).write_text(json.dumps(content))

    @contextmanager
    def step(self, name, file="policy_preprocessor.json"):
        with self.json(file) as content:
            yield next(step for step in content["steps"] if step["registry_name"] == name)

    @contextmanager
    def tensors(self, pattern=None):
        """By default the weights, or the first file of them."""
        (path,) = self.folder.glob(pattern) if pattern else self._weights()[:1]
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        yield tensors
        save_file(tensors, path)

    def _weights(self):
        return [*self.folder.glob(WEIGHTS), *sorted(self.folder.glob(f"*/*{WEIGHTS}"))]


@pytest.fixture(scope="session")
def restored(tmp_path_factory):
    """The folder of a recording's checkpoint, shared between tests."""

    @cache
    def restore(name):
        folder = restore_checkpoint(COMMITTED / name, tmp_path_factory.mktemp(name))
        if (adapter := folder / "adapter_config.json").exists():
            base = {"base_model_name_or_path": str(restore(name.removesuffix("-lora")))}
            adapter.write_text(json.dumps(json.loads(adapter.read_text()) | base))
        return folder

    return restore


@pytest.fixture
def checkpoint(restored, tmp_path):
    return lambda name: Checkpoint(name, shutil.copytree(restored(name), tmp_path / name))
