"""Everything that an operator can set. Each field is an option of `alexserve serve`, and a variable."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, StringConstraints, ValidationError, model_validator

from alexserve.model.errors import InvalidRequest, first_fault
from alexserve.model.options import MAX_MEGAPIXELS, DeviceChoice, PrecisionChoice

Origin = Annotated[str, StringConstraints(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/\s]+)$")]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    host: str = Field("127.0.0.1", min_length=1, title="ADDRESS", description="0.0.0.0 opens it to other machines.")
    port: int = Field(8000, ge=0, le=65535, title="N", description="0 takes a free one.")
    device: DeviceChoice = Field("auto", description="auto is CUDA where it really runs, else the CPU.")
    precision: PrecisionChoice = Field("auto", description="auto is int8 on a CPU, if the model passed its check.")
    threads: int | None = Field(None, ge=1, title="N", description="Workers. By default, one for each CPU allowed.")
    uncertainty: bool = Field(True, description="Offer /v1/uncertainty.")
    api_key: SecretStr | None = Field(None, min_length=1, title="KEY", description="Require this Bearer token.")
    cors_origin: tuple[Origin, ...] = Field((), title="ORIGIN", description="Let pages from here call it. Repeatable.")
    max_request_mb: float = Field(100, gt=0, title="MB", description="The largest request body.")
    max_images: int = Field(256, ge=1, title="N", description="The most pictures in a request.")
    max_megapixels: float = Field(
        MAX_MEGAPIXELS, gt=0, title="MP", description="The largest picture, and the most being decoded at once."
    )
    max_samples: int = Field(1024, ge=2, title="N", description="The most dropout samples in a request.")
    max_queued_mb: float = Field(300, gt=0, title="MB", description="Uploads held at once. Beyond it: 503.")
    upload_timeout: float = Field(30, gt=0, title="SECONDS", description="How long an upload may stall.")
    access_log: bool = Field(True, description="Log a line for each request.")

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
