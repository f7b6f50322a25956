from pathlib import Path

import pytest

from qi_models.errors import LoadError
from qi_server.settings import Settings, read_settings


@pytest.fixture
def config(tmp_path):
    return tmp_path / "qi.toml"


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    config.write_text('port = 1\nsteps = 1\npreset = "aloha"\n')
    monkeypatch.setenv("QI_PORT", "2")
    monkeypatch.setenv("QI_STEPS", "2")
    monkeypatch.setenv("QI_OPTIONAL_CAMERAS", '["wrist"]')
    settings = read_settings(config, {"port": 0, "steps": None, "model": "demo"})
    assert settings == Settings(port=0, steps=2, preset="aloha", optional_cameras=["wrist"])


def test_file_saved_on_windows(config):
    config.write_bytes(b'\xef\xbb\xbfport = 1\r\ncache_dir = "~/qi"\r\n')
    assert read_settings(config, {}) == Settings(port=1, cache_dir=Path.home() / "qi")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"prot = 1", "'prot' is not a setting; the settings are .*port"),
        (b"[server]\nport = 1", "'server' is not a setting"),
        (b"port = 70000", "port: .*65535"),
        (b"port = 1\nport = 2", "cannot be read as TOML"),
        (b'device = "gpu"', "device: .*'cuda'"),
        (b'host = ""', "host: "),
        ("port = 1".encode("utf-16"), "UTF-8"),
        (None, "No such file"),
    ],
)
def test_bad_file(config, content, reason):
    if content:
        config.write_bytes(content)
    with pytest.raises(LoadError, match=reason):
        read_settings(config, {})


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("QI_APIKEY", "s3cret", "QI_APIKEY is not a setting"),
        ("QI_API_KEY", "", "api_key: "),
        ("QI_API_KEY", "s3cret\r", "api_key: .*line break"),
        ("QI_OPTIONAL_CAMERAS", "wrist", "optional_cameras.*as JSON"),
    ],
)
def test_bad_variable(monkeypatch, name, value, reason):
    monkeypatch.setenv(name, value)
    with pytest.raises(LoadError, match=reason) as told:
        read_settings(None, {})
    assert "s3cret" not in str(told.value)
