"""Settings. Flags beat `QI_*` variables, which beat the TOML file. An unknown setting is an error."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from qi_models.errors import LoadError
from qi_models.files import default_cache, read_toml, validate

ENV_PREFIX = "QI_"


def _fits_a_header(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key is one or more ASCII characters, with no space or line break")
    return key


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
PortNumber = Annotated[int, Field(ge=0, le=65535)]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser())]


class PolicySettings(BaseModel):
    """The keyword arguments of `Policy.load`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    preset: str | None = None
    tokenizer: UserPath | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["fp32", "bf16", "fp16", "fp8", "int8"] | None = None
    steps: Annotated[int, Field(ge=1, le=100)] | None = None
    max_batch: Annotated[int, Field(ge=1, le=256)] = 1
    optional_cameras: list[str] = []
    lerobot_version: Literal["0.4", "0.5"] | None = None
    statistics: str | None = None
    base_model: str | None = None
    embodiment: str | None = None
    action_tokenizer: UserPath | None = None
    dit_cache: bool | list[int] = False
    warm_start: PositiveInt | None = None
    tasks: Annotated[list[str], Field(max_length=256)] = []
    variant: Literal["base", "joint", "idm"] | None = None
    shift: Annotated[float, Field(ge=0.01, le=100)] | None = None
    predict_frames: bool = False
    planner: Literal["sft", "sft-reasoning", "rl"] | None = None
    guidance: Annotated[float, Field(ge=1, le=100)] | None = None
    prompt_format: Literal["text", "json"] | None = None
    guidance_parallel: bool = False
    tensor_parallel: Annotated[int, Field(ge=1, le=64)] = 1
    rank_timeout: Positive = 60
    weight_updates: bool = False
    onnx_providers: list[str] = []
    self_check: bool = True
    kernels: Literal["auto", "portable"] = "auto"
    sms: PositiveInt | None = None
    tuning_seconds: NonNegativeFloat = 45
    cache_dir: UserPath = Field(default_factory=default_cache)
    rtc_schedule: Literal["linear", "exp", "ones", "zeros"] = "linear"
    rtc_max_guidance: Positive | None = None
    rtc_execution_horizon: PositiveInt = 10
    action_min: list[float] | None = None
    action_max: list[float] | None = None
    action_step: list[PositiveFloat] | None = None
    step_from_state: bool | None = None


class ServerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: PortNumber = 8000
    rest_port: PortNumber | None = None
    grpc_port: PortNumber | None = None
    lerobot_port: PortNumber | None = None
    groot_port: PortNumber | None = None
    replicas: Annotated[int, Field(ge=1, le=1024)] | None = None
    ray_address: str | None = None
    state_groups: dict[str, PositiveInt] = {}
    action_groups: dict[str, PositiveInt] = {}
    seed: NonNegativeInt | None = None
    api_key: Annotated[SecretStr, AfterValidator(_fits_a_header)] | None = None
    allow_unauthenticated: bool = False
    allowed_origins: list[str] = []
    tls_cert: UserPath | None = None
    tls_key: UserPath | None = None
    max_message_mb: PositiveInt = 80
    max_connections: PositiveInt = 64
    deadline_ms: Annotated[float, Field(gt=0, le=10**9)] | None = None
    stall_seconds: Positive | None = None
    record: UserPath | None = None
    record_mb: PositiveInt = 2000
    poll_ms: Annotated[float, Field(ge=0, le=10**9)] = 100
    cpus: list[NonNegativeInt] = []
    realtime_priority: Annotated[int, Field(ge=1, le=99)] | None = None

    @property
    def max_message_bytes(self) -> int:
        return self.max_message_mb * 10**6

    @property
    def other_ports(self) -> dict[str, int]:
        """Of the transports that are on, beside WebSocket."""
        ports = {name.removesuffix("_port"): port for name, port in self if name.endswith("_port")}
        return {name: port for name, port in ports.items() if port is not None}


class Settings(PolicySettings, ServerSettings):
    pass


class _Environment(Settings, BaseSettings):  # type: ignore[misc]
    pass


def read_settings(config: Path | None, flags: Mapping[str, Any]) -> Settings:
    """`flags` are a command's arguments, None where not given. Only those that name settings are read."""
    known = {ENV_PREFIX + name.upper() for name in Settings.model_fields}
    if unknown := [
        name for name in os.environ if name.upper().startswith(ENV_PREFIX) and name.upper() not in known
    ]:
        raise LoadError(f"{unknown[0]} is not a setting; the variables are {', '.join(sorted(known))}")
    try:
        variables = EnvSettingsSource(_Environment, env_prefix=ENV_PREFIX)()
    except SettingsError as error:
        raise LoadError(f"{error}; write a list as JSON") from error
    file = read_toml(config) if config else {}
    if unknown := [name for name in file if name not in Settings.model_fields]:
        names = ", ".join(Settings.model_fields)
        raise LoadError(f"{config}: {unknown[0]!r} is not a setting; the settings are {names}")
    given = {
        name: value for name, value in flags.items() if name in Settings.model_fields and value is not None
    }
    return validate(file | variables | given, Settings, "settings")
