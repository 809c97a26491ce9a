"""What requests and answers hold. These both check the input and describe it in the OpenAPI document."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from flowmark.format.payload import parse_id
from flowmark.ledger import check_labels
from flowmark.marking.marker import MAX_STRENGTH
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.stills.writing import STILL_SUFFIXES
from flowmark.media.writing.encoders import Encoding
from flowmark.reading.samples import Region
from flowmark.text import parse_bitrate

MAX_BATCH_FILES = 10_000
CONTAINER_NAMES = [suffix.removeprefix(".") for suffix in (*CONTAINERS, *STILL_SUFFIXES)]

Id = Annotated[str, AfterValidator(parse_id)]
Bitrate = Annotated[int, BeforeValidator(lambda given: parse_bitrate(str(given)), json_schema_input_type=int | str)]
Labels = Annotated[dict[str, str], AfterValidator(lambda labels: check_labels(labels))]


class Strict(BaseModel):
    # A misspelt `id` must not quietly give a random one.
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, given: Any) -> Any:
        """JSON can spell half of a surrogate pair, which no name, record or store can hold."""
        try:
            json.dumps(given, ensure_ascii=False, default=repr).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{error.object[error.start]!a} is not a Unicode character") from None
        return given


class MarkOptions(Strict):
    strength: float = Field(default=1.0, gt=0, le=MAX_STRENGTH, description="Scales the mark.")
    codec: str | None = Field(default=None, description="Default: the source's.")
    crf: float | None = Field(default=None, description="Default: visually transparent, 18 for H.264.")
    preset: str | None = Field(default=None, description="Encoder speed, by x264's names. Default: medium.")
    lossless: bool = False
    bitrate: Bitrate | None = Field(default=None, description="Bits a second, such as 5M, in place of a CRF.")
    keyframe_seconds: float | None = Field(default=None, description="Put a keyframe at each multiple of this.")
    sign: bool | None = Field(default=None, description="Add Content Credentials. Default: if the service can.")

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.codec, self.crf, self.preset, self.lossless, self.bitrate, self.keyframe_seconds)

    @model_validator(mode="after")
    def _can_be_encoded(self) -> "MarkOptions":
        _ = self.encoding
        return self


class EmbedOptions(MarkOptions):
    id: Id | None = Field(default=None, description="16 hex digits, or 28 to fill the whole word. Default: random.")
    container: Literal[tuple(CONTAINER_NAMES)] | None = Field(  # type: ignore[valid-type]
        default=None, description="Default: the upload's own."
    )
    label: list[str] = Field(default=[], description="NAME=VALUE, recorded with the ID in the ledger. Repeatable.")
    name: str = Field(default="upload", max_length=255, description="What the ledger calls the file.")

    @property
    def labels(self) -> dict[str, str]:
        labels: dict[str, str] = {}
        for name, equals, value in (each.partition("=") for each in self.label):
            if not equals or labels.setdefault(name, value) != value:
                raise ValueError("Give each label once, as label=NAME=VALUE")
        return check_labels(labels)

    @model_validator(mode="after")
    def _has_good_labels(self) -> "EmbedOptions":
        _ = self.labels
        return self


class ReadOptions(Strict):
    expect: list[Id] = Field(default=[], description="Confirm this ID; works on more damaged copies. Repeatable.")
    original: str | None = Field(
        default=None, description="A URI or absolute path under an allowed prefix. Default: the ledger's."
    )
    report: bool = Field(default=False, description="Answer with the page of the command's --report, not JSON.")


class DetectOptions(ReadOptions):
    scan_all: bool = Field(default=False, description="Read the whole file, and list every ID with its times.")
    region: str | None = Field(
        default=None, pattern=r"^[0-9]{1,9}(,[0-9]{1,9}){3}$", description="X,Y,W,H in pixels: read only this part."
    )
    no_original: bool = Field(default=False, description="Open no original that the ledger leads to.")

    @property
    def box(self) -> Region | None:
        return None if self.region is None else Region.of(Region(*map(int, self.region.split(","))))

    @model_validator(mode="after")
    def _can_be_read(self) -> "DetectOptions":
        _ = self.box
        if self.no_original and self.original is not None:
            raise ValueError("`original` and `no_original` exclude each other")
        return self


class VerifyOptions(ReadOptions):
    frames: int | None = Field(default=None, ge=1, description="The original's frame count, to check the end too.")


class BatchFile(Strict):
    source: str = Field(description="A URI or absolute path under an allowed prefix.")
    output: str | None = Field(default=None, description="A name under `destination`. Default: the source's file name.")
    id: Id | None = None
    labels: Labels = Field(default={}, description="Added to the batch's, and winning over them.")


class BatchRequest(MarkOptions):
    destination: str = Field(description="The folder for the outputs and their ledger.")
    files: list[BatchFile] = Field(min_length=1, max_length=MAX_BATCH_FILES)
    labels: Labels = Field(default={}, description="Recorded with each file's ID in the ledger.")
    redo: bool = Field(default=False, description="Mark again the files whose copies were made with other settings.")


class FileResult(BaseModel):
    source: str
    output: str
    status: Literal["waiting", "marked", "failed", "cancelled"]
    id: str | None = None
    frames: int | None = None
    psnr: float | None = None
    not_carried: str | None = None
    error: str | None = None


class BatchSummary(BaseModel):
    id: str
    status: Literal["queued", "running", "cancelling", "cancelled", "done", "failed"] = Field(
        description="`done` when every file has been marked or has failed; `failed` when the batch could not be run."
    )
    destination: str
    model: str | None = Field(description="Fixed when the batch starts.")
    error: str | None = Field(description="Why the batch failed, or why it is waiting to be tried again.")
    waiting: int
    marked: int
    failed: int
    cancelled: int
    other_settings: dict[str, int] = Field(
        description="How many files were skipped although their copies have other settings, by what differs."
    )
    mlflow_run_id: str | None


class BatchStatus(BatchSummary):
    files: list[FileResult]


class ListOptions(Strict):
    limit: int = Field(default=20, ge=1, le=100)
    before: str | None = Field(default=None, description="A batch's ID: list those that are older.")
    unfinished: bool = Field(default=False, description="List only those that have not ended.")


class BatchList(BaseModel):
    batches: list[BatchSummary] = Field(description="The newest first.")
    next: str | None = Field(description="Give it as `before` for the next page, if there is one.")


class Health(BaseModel):
    status: Literal["ok"]
    model: str = Field(description="The MLflow version, or else the fingerprint of the weights.")
