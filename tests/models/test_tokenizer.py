import logging
import shutil

import pytest
import tokenizers
from huggingface_hub import constants

from qi_models.errors import LoadError
from qi_models.tokenizer import locate_tokenizer, read_tokenizer
from scripts.recordings import TOKENIZER

NAMES = ("tokenizer.json", "tokenizer.model")
IDS = read_tokenizer(TOKENIZER / "tokenizer.model").encode("put the red cup")


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.mark.parametrize("name", ["lerobot-pi05", "openpi-pi0"])
def test_a_missing_tokenizer_says_how_to_supply_it(checkpoint, name):
    saved = checkpoint(name)
    shutil.rmtree(saved.folder / "tokenizer")
    with pytest.raises(LoadError, match=r"tokenizer/tokenizer\.\w+ is missing.*paligemma.*--tokenizer PATH"):
        saved.load()
    assert saved.actions(tokenizer=TOKENIZER).shape == saved.case.actions.shape


@pytest.mark.parametrize("name", NAMES)
def test_the_hubs_cache_serves_offline(hub_cache, tmp_path, name):
    repository, commit = hub_cache / "models--lab--text", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    shutil.copy(TOKENIZER / name, repository / "snapshots" / commit)
    assert (
        read_tokenizer(locate_tokenizer(None, tmp_path, "lab/text", NAMES)).encode("put the red cup") == IDS
    )


def test_a_given_path_is_never_replaced_by_another_tokenizer(tmp_path):
    with pytest.raises(LoadError, match=r"--tokenizer .*absent is neither"):
        locate_tokenizer(tmp_path / "absent", TOKENIZER.parent, "lab/text", NAMES)


@pytest.mark.parametrize("content", [b"", b"{}", b"version https://git-lfs.github.com/spec/v1\n"])
@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_is_no_tokenizer(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LoadError, match=name):
        read_tokenizer(tmp_path / name)


def test_a_tokenizer_without_bos(tmp_path):
    text = (TOKENIZER / "tokenizer.json").read_text("utf-8")
    (tmp_path / "tokenizer.json").write_text(text.replace("<bos>", "<s>"), "utf-8")
    with pytest.raises(LoadError, match="no <bos>"):
        read_tokenizer(tmp_path / "tokenizer.json")


def test_saved_padding_and_truncation_are_switched_off(tmp_path):
    fast = tokenizers.Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))
    fast.enable_padding(length=48)
    fast.enable_truncation(2)
    fast.save(str(tmp_path / "tokenizer.json"))
    assert read_tokenizer(tmp_path / "tokenizer.json").encode("put the red cup") == IDS


def test_a_tokenizer_of_another_size_is_flagged(checkpoint, caplog):
    saved = checkpoint("lerobot-pi05")
    saved.load()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    path = str(saved.folder / "tokenizer/tokenizer.json")
    fast = tokenizers.Tokenizer.from_file(path)
    fast.add_tokens([f"<extra{index}>" for index in range(100)])
    fast.save(path)
    saved.load()
    assert "the tokenizer has 500 tokens and the model 400" in caplog.text
