"""What answers hold, as the OpenAPI document describes it."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from flowmark.detection import Detection
from flowmark.ledger.rows import Row
from flowmark.verification import Verification


@dataclass(frozen=True, kw_only=True)
class _Traced:
    original: Row | None = None
    originals: tuple[Row, ...] = ()


@dataclass(frozen=True)
class DetectAnswer(_Traced, Detection):
    """`original` and `originals` are there if the service has a ledger."""


@dataclass(frozen=True)
class VerifyAnswer(_Traced, Verification):
    """`original` and `originals` are there if the service has a ledger."""


class FileResult(BaseModel):
    source: str
    output: str
    status: Literal["waiting", "marked", "failed"]
    id: str | None = None
    frames: int | None = None
    psnr: float | None = None
    not_carried: str | None = None
    error: str | None = None


class BatchStatus(BaseModel):
    id: str
    status: Literal["queued", "running", "done", "failed"] = Field(
        description="`done` when every file has been marked or has failed; `failed` when the batch could not be run."
    )
    model: str | None = Field(description="Fixed when the batch starts.")
    error: str | None = Field(description="Why the batch failed, or why it is waiting to be tried again.")
    waiting: int
    marked: int
    failed: int
    files: list[FileResult]


class Health(BaseModel):
    status: Literal["ok"]
    model: str = Field(description="The MLflow version, or else the fingerprint of the weights.")
