import json

import pytest
from typer.testing import CliRunner

from qi_server.cli import app
from tests.models.conftest import checkpoint, restored  # noqa: F401


@pytest.fixture
def qi(tmp_path, monkeypatch):
    """Runs the command in this process. With --json, the result has `facts`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("qi_server.options.start_logging", lambda: None)

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        result.facts = json.loads(result.stdout) if "--json" in arguments and result.stdout else None
        return result

    return run
