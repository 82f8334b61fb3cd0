"""Server settings. Each field is also a command-line option and an environment variable."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Final, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    SecretStr,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from alexserve.errors import InvalidRequest, first_fault
from alexserve.options import DEFAULTS, MAX_MEGAPIXELS, Crops, DeviceChoice, PrecisionChoice
from alexserve.sorting import MIN_PROBABILITY

Origin = Annotated[str, StringConstraints(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/\s]+)$")]

_MAX_KEY: Final = 8192  # it has to fit in a request's headers


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    host: str = Field("127.0.0.1", min_length=1, title="ADDRESS", description="0.0.0.0 opens it to other machines.")
    port: int = Field(8000, ge=0, le=65535, title="N", description="0 picks a free port.")
    root_path: str = Field("", title="PATH", description="The path prefix behind a proxy, such as /vision.")
    device: DeviceChoice = Field("auto", description="auto uses CUDA if it works, else the CPU.")
    precision: PrecisionChoice = Field("auto", description="auto uses int8 (CPU) or fp16 (GPU) if checked at export.")
    threads: int | None = Field(None, ge=1, title="N", description="Threads per worker. By default, all CPUs.")
    crops: Crops = Field(DEFAULTS.crops, description="For predictions whose request does not say.")
    watch: bool = Field(False, description="Roll out a model when its folder changes, as SIGHUP does.")
    capture: Path | None = Field(None, title="FOLDER", description="Keep the unsure and unfamiliar uploads here.")
    capture_below: float = Field(
        MIN_PROBABILITY, ge=0, le=1, title="P", description="An answer is unsure below this probability."
    )
    max_capture_mb: float = Field(1000, gt=0, title="MB", description="Capture stops while its folder is this large.")
    uncertainty: bool = Field(True, description="Offer /v1/uncertainty.")
    api_key: SecretStr | None = Field(None, title="KEY", description="Require this Bearer token.")
    cors_origin: tuple[Origin, ...] = Field((), title="ORIGIN", description="Allow this web origin. Repeatable.")
    max_request_mb: float = Field(100, gt=0, title="MB", description="The largest request body.")
    max_images: int = Field(256, ge=1, title="N", description="The most images in a request.")
    max_megapixels: float = Field(
        MAX_MEGAPIXELS, gt=0, title="MP", description="The largest image, and the total being decoded at once."
    )
    max_samples: int = Field(1024, ge=2, title="N", description="The most dropout samples in a request.")
    max_queued_mb: float = Field(300, gt=0, title="MB", description="Memory for uploads and replies. 503 when full.")
    upload_timeout: float = Field(30, gt=0, title="SECONDS", description="How long an upload or a reply may stall.")
    max_connections: int = Field(2048, ge=1, title="N", description="At the limit, the idlest connection is closed.")
    drain_timeout: float = Field(25, ge=0, le=86_400, title="SECONDS", description="The grace period after SIGTERM.")
    access_log: bool = Field(True, description="Log a line for each request.")

    @field_validator("root_path")
    @classmethod
    def _plain_prefix(cls, path: str) -> str:
        prefix = f"/{path.strip('/')}".rstrip("/")
        if not re.fullmatch(r"(/(?!\.\.?(/|$))[\w.~@:+=,-]+)*", prefix, re.ASCII):
            raise ValueError("it must be a plain path, such as /vision or /models/birds")
        return prefix

    @field_validator("capture", mode="before")
    @classmethod
    def _full_path(cls, folder: str | None) -> Path | None:
        if folder == "":
            raise ValueError("it must name a folder")
        return Path(os.path.expanduser(folder)).absolute() if folder else None  # noqa: PTH111 (it never raises)

    @field_validator("api_key")
    @classmethod
    def _key_can_be_sent(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is None:
            return None
        key = secret.get_secret_value().strip()  # a key from a file ends in a newline, and HTTP trims spaces
        if not key:
            raise ValueError("the key is empty: give one, or unset ALEXSERVE_API_KEY and --api-key to serve without")
        if not key.isprintable():
            raise ValueError("the key has a line break or another unprintable character inside it")
        if len(key) > _MAX_KEY:
            raise ValueError(f"the key is over the limit of {_MAX_KEY} characters")
        return SecretStr(key)

    @model_validator(mode="after")
    def _largest_request_fits_the_queue(self) -> Self:
        if self.max_request_mb > self.max_queued_mb:
            raise ValueError("--max-request-mb must not be more than --max-queued-mb")
        return self

    @classmethod
    def checked(cls, options: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise InvalidRequest(f"bad setting: {first_fault(error)}") from None


class ServerSettings(Settings):
    """The options of `alexserve serve`. The limits apply to all the workers together."""

    workers: Literal["auto"] | PositiveInt = Field(
        "auto", title="auto|N", description="Server processes. auto starts one per CPU, if they fit in memory."
    )

    @field_validator("workers", mode="wrap")
    @classmethod
    def _one_message(cls, workers: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(workers)
        except ValidationError:
            raise ValueError("it must be auto, or a whole number from 1") from None


class ClusterSettings(Settings):
    """The options of `alexserve cluster`. The limits apply to each replica separately."""

    threads: int = Field(1, ge=1, title="N", description="Threads per replica. Ray reserves a CPU for each.")
    ray_address: str | None = Field(
        None, min_length=1, title="ADDRESS", description="A running Ray cluster, or auto. By default, start one here."
    )
    replicas: int = Field(1, ge=1, title="N", description="How many replicas; with --max-replicas, the minimum.")
    max_replicas: int | None = Field(None, ge=1, title="N", description="Scale up to this many under load.")
    target_requests: int = Field(16, ge=1, title="N", description="Autoscaling target: open requests per replica.")
    gpu_share: float = Field(0, ge=0, le=1, title="FRACTION", description="How much of a GPU each replica gets.")

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or self.replicas

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        if self.replica_limit < self.replicas:
            raise ValueError("--max-replicas must not be less than --replicas")
        if self.device == "cuda" and not self.gpu_share:
            raise ValueError("--device cuda needs --gpu-share, such as 1 or 0.25")
        if self.device == "cpu" and self.gpu_share:
            raise ValueError("--gpu-share would reserve a GPU that --device cpu leaves idle")
        if 0 < self.gpu_share < 0.0001:
            raise ValueError("--gpu-share must be 0, or at least 0.0001")
        return self
