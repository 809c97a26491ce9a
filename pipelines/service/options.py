"""What requests may carry. These both check the input and describe it in the OpenAPI document."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from flowmark.format.payload import parse_id
from flowmark.marking.marker import MAX_STRENGTH
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.stills.writing import STILL_SUFFIXES
from flowmark.media.writing.encoders import Encoding

MAX_BATCH_FILES = 10_000
CONTAINER_NAMES = [suffix.removeprefix(".") for suffix in (*CONTAINERS, *STILL_SUFFIXES)]

Id = Annotated[str, AfterValidator(parse_id)]


class Strict(BaseModel):
    # A misspelt `id` must not quietly give a random one.
    model_config = ConfigDict(extra="forbid")


class MarkOptions(Strict):
    strength: float = Field(default=1.0, gt=0, le=MAX_STRENGTH, description="Scales the mark.")
    codec: str | None = Field(default=None, description="Default: the source's.")
    crf: float | None = Field(default=None, description="Default: visually transparent, 18 for H.264.")
    preset: str | None = Field(default=None, description="Encoder speed, by x264's names. Default: medium.")
    lossless: bool = False

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.codec, self.crf, self.preset, self.lossless)

    @model_validator(mode="after")
    def _can_be_encoded(self) -> "MarkOptions":
        _ = self.encoding
        return self


class EmbedOptions(MarkOptions):
    id: Id | None = Field(default=None, description="16 hex digits, or 28 to fill the whole word. Default: random.")
    container: Literal[tuple(CONTAINER_NAMES)] | None = Field(  # type: ignore[valid-type]
        default=None, description="Default: the upload's own."
    )


class ReadOptions(Strict):
    expect: Id | None = Field(default=None, description="Confirm this ID; works on more damaged copies.")


class DetectOptions(ReadOptions):
    scan_all: bool = Field(default=False, description="Read the whole file, and list every ID with its times.")


class VerifyOptions(ReadOptions):
    frames: int | None = Field(default=None, ge=1, description="The original's frame count, to check the end too.")


class BatchFile(Strict):
    source: str = Field(description="An s3:// URI or absolute path under an allowed prefix.")
    output: str | None = Field(default=None, description="A name under `destination`. Default: the source's file name.")
    id: Id | None = None


class BatchRequest(MarkOptions):
    destination: str = Field(description="The folder for the outputs and their ledger.")
    files: list[BatchFile] = Field(min_length=1, max_length=MAX_BATCH_FILES)
