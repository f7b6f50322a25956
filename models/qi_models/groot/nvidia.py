"""The checkpoints of NVIDIA's own repository, read as LeRobot reads them."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from qi_models.errors import LoadError
from qi_models.files import Stored, read_json, validate
from qi_models.groot.checkpoint import Description, with_libero_gripper
from qi_models.groot.config import Architecture, Images, Index, Modalities, Scaling, Statistics
from qi_models.groot.embodiment import read_groups
from qi_models.interface import Camera, Options
from qi_models.lerobot import STATE

log = logging.getLogger(__name__)
LIBERO, PROCESSOR = "libero_sim", "processor_config.json"


class Processing(Scaling):
    modality_configs: dict[str, Any]
    formalize_language: bool = True
    clip_outliers: bool = True


class ProcessorFile(Stored):
    processor_kwargs: dict[str, Any]


def describe(folder: Path, options: Options) -> Description:
    if options.base_model:
        raise LoadError("--base-model is for LeRobot's checkpoints of GR00T, and this one is NVIDIA's")
    architecture = read_json(folder / "config.json", Architecture)
    # At the end of a training run, these files are in a folder of their own.
    if not (folder / PROCESSOR).exists() and (folder / "processor").is_dir():
        folder /= "processor"
    path = folder / PROCESSOR
    content = read_json(path, ProcessorFile).processor_kwargs
    processing = validate(content, Processing, str(path))
    statistics = read_json(folder / "statistics.json", dict[str, Any])
    indices = read_json(folder / "embodiment_id.json", dict[str, Index])
    tags = [tag for tag in processing.modality_configs if statistics.get(tag) and tag in indices]
    tag = options.embodiment or (tags[0] if len(tags) == 1 else None)
    if tag is None or tag not in tags:
        raise LoadError(
            f"{folder}: choose with --embodiment from {', '.join(tags) or 'none; it is not fine-tuned'}"
        )

    modalities = validate(processing.modality_configs[tag], Modalities, f"{path}, {tag}")
    own = validate(statistics[tag], Statistics, f"{folder / 'statistics.json'}, {tag}")
    embodiment = read_groups(tag, indices[tag], modalities, own, processing, architecture.action_horizon)
    embodiment = replace(embodiment, clips_state=processing.clip_outliers)
    if not modalities.video or (ticks := modalities.video.delta_indices) != sorted({*ticks}) or ticks[-1]:
        raise LoadError(f"{path}: {tag} needs cameras, whose delta_indices rise and end at 0")

    # Without a target, the other sizes that are absent take their defaults too.
    stated = {key: value for key, value in content.items() if value is not None}
    crop = {"image_crop_size": None} if "image_target_size" in stated else {}
    images = validate(crop | stated, Images, str(path))
    keys, size = modalities.video.modality_keys, images.image_target_size
    cameras = [Camera((f"observation.images.{key}", f"video.{key}"), size) for key in keys]
    past = [
        Camera(tuple(f"{name}_minus{-tick}" for name in camera.names), size, "optional")
        for tick in ticks[:-1]
        for camera in cameras
    ]
    if past:
        names = ", ".join(camera.names[0] for camera in past)
        log.warning(
            "%s was trained with earlier frames too. Send %s, or the present ones stand in", tag, names
        )
    return Description(
        architecture,
        with_libero_gripper(embodiment) if tag == LIBERO else embodiment,
        cameras + past,
        len(ticks),
        (STATE,),
        images,
        processing.formalize_language,
        architecture.model_name,
    )
