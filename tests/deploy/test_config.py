import re
from pathlib import Path

from qi_server.settings import Settings, read_settings

EXAMPLE = Path(__file__).parents[2] / "deploy/qi.toml"


def test_the_example_changes_no_default():
    assert read_settings(EXAMPLE, {}) == Settings()


def test_each_line_of_the_example_is_a_valid_setting(tmp_path):
    lines = re.findall(r"^#(\w+ = .*)", EXAMPLE.read_text(), re.M)
    (tmp_path / "qi.toml").write_text("\n".join(lines))
    assert len(read_settings(tmp_path / "qi.toml", {}).model_fields_set) == len(lines) > 10
