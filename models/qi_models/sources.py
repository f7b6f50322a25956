"""From a model's name to a folder on this machine. What is cached is used without asking the network."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import huggingface_hub

from qi_models import buckets
from qi_models.errors import LoadError
from qi_models.files import first_line

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?P<inner>(/\w[\w.-]*)*)(@(?P<revision>[\w./-]+))?")
HUB_FILES = ("*.json", "*.jinja", "*.safetensors", "*.model", "params/*")
TRAINING_FILES = ("train_state/*", "training_state/*", "checkpoints/*", "optimizer*")
HUB_TIMEOUT = 5


def fetch_checkpoint(name: str, cache_dir: Path) -> Path:
    path = Path(name).expanduser()
    if name.startswith(buckets.SCHEME):
        path = buckets.fetch(name, cache_dir, TRAINING_FILES)
    elif not path.exists():
        path = _fetch_from_hub(name)
    if not path.is_dir():
        raise LoadError(f"{name} is a file; give the checkpoint's folder")
    # LeRobot's training saves the model beside its optimiser's state.
    return path / "pretrained_model" if (path / "pretrained_model").is_dir() else path


def find_side_file(checkpoint: Path, source: str, name: str) -> Path | None:
    """A file of the folder or hub repository that a checkpoint names, if it is on this machine."""
    if (path := checkpoint / source / name).is_file():
        return path
    with suppress(ValueError):
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(source, name), str):
            return Path(cached)
    return None


def fetch_hub_file(repository: str, name: str) -> Path:
    try:
        huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url(repository, name), timeout=HUB_TIMEOUT
        )
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:
        raise LoadError(
            f"the hub did not give {repository} ({first_line(error)}); if it is gated, "
            "accept its licence and set HF_TOKEN"
        ) from error


def _fetch_from_hub(name: str) -> Path:
    match = HUB_NAME.fullmatch(name)
    if not match:
        raise LoadError(f"{name}: no such folder (a model is a folder, a hub id, gs://... or random:FAMILY)")
    repository, revision, inner = match["repository"], match["revision"], f"{match['inner']}/".lstrip("/")
    download = partial(
        huggingface_hub.snapshot_download,
        repository,
        revision=revision,
        allow_patterns=[inner + pattern for pattern in HUB_FILES],
        ignore_patterns=[inner + pattern for pattern in TRAINING_FILES],
    )
    with suppress(OSError, ValueError):
        folder = Path(download(local_files_only=True), inner)
        # Other programs leave snapshots that hold only a config.
        if any(folder.rglob("*model*.safetensors")) or (folder / "params").is_dir():
            return folder
    try:
        # The download itself waits and retries for long; this fails soon when there is no network.
        huggingface_hub.model_info(repository, revision=revision, timeout=HUB_TIMEOUT)
        folder = Path(download(), inner)
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        raise LoadError(
            f"{name} is no folder here, and the hub did not give it: {first_line(error)}"
        ) from error
    if not folder.exists():
        raise LoadError(f"{name}: the repository has no checkpoint there")
    return folder
