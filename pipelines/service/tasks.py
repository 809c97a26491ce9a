"""The work on one upload. It runs in a worker's process, where a decoder can crash or hang without harm."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2

from flowmark.detection import detect
from flowmark.embedding import embed
from flowmark.errors import FlowMarkError, InputError
from flowmark.format.payload import KnownIds
from flowmark.keys import Key
from flowmark.media.containers.naming import own_suffix
from flowmark.verification import FrameCount, verify
from pipelines.isolation import Report, ReportingModel
from pipelines.service.options import DetectOptions, EmbedOptions, VerifyOptions
from pipelines.service.settings import Settings

if TYPE_CHECKING:
    from flowmark.ledger.folder import Ledger

UPLOAD = Path("the upload")  # The library's messages call a file by its name.
_KNOWN_IDS_SECONDS = 60
_MARKING_NICENESS = 5

Options = EmbedOptions | DetectOptions | VerifyOptions


class UnavailableError(FlowMarkError):
    """The fault is the service's, not the upload's."""


@dataclass(frozen=True)
class Task:
    options: Options
    folder: Path
    model_folder: Path


class UploadWork:
    def __init__(self, report: Report, settings: Settings, key: Key, model_folder: Path) -> None:
        cv2.setNumThreads(1)
        self._report, self._settings, self._key = report, settings, key
        self._model = ReportingModel(model_folder, settings.device, report)
        self._known: KnownIds | tuple[()] = ()
        self._known_until = 0.0

    def ready(self) -> None:
        """Calling this starts the process."""

    def run(self, task: Task) -> dict[str, Any]:
        try:
            if task.model_folder != self._model.folder:
                self._model = ReportingModel(task.model_folder, self._settings.device, self._report)
            with chdir(task.folder):
                if not isinstance(task.options, EmbedOptions):
                    return self._trace(task.options) if self._settings.ledger else self._read(task.options)
                with ThreadPoolExecutor(1, initializer=_give_way) as thread:
                    return thread.submit(self._embed, task.options).result()
        except OSError as error:
            raise UnavailableError(str(error)) from error
        except FlowMarkError as error:
            if type(error) is FlowMarkError:  # The output could not be written.
                raise UnavailableError(str(error)) from error
            raise

    def _embed(self, options: EmbedOptions) -> dict[str, Any]:
        suffix = f".{options.container}" if options.container else own_suffix(UPLOAD)
        if suffix is None:
            raise InputError("The upload's format cannot be written. Add container=mkv, or for a still container=png.")
        output = f"marked{suffix}"
        result = embed(
            UPLOAD,
            output,
            id=options.id,
            strength=options.strength,
            encoding=options.encoding,
            overwrite=True,
            key=self._key,
            model=self._model,
            on_frame=self._report,
        )
        return asdict(result) | {"output": output}

    def _read(self, options: DetectOptions | VerifyOptions, frames: FrameCount = None) -> dict[str, Any]:
        common: dict[str, Any] = {
            "expect": options.expect,
            "known": self._known,
            "key": self._key,
            "model": self._model,
        }
        if isinstance(options, DetectOptions):
            return asdict(detect(UPLOAD, scan_all=options.scan_all, **common))
        return asdict(verify(UPLOAD, original_frames=options.frames or frames, **common))

    def _trace(self, options: DetectOptions | VerifyOptions) -> dict[str, Any]:
        from flowmark.ledger.tracing import original_frames, with_originals

        ledger = self._open_ledger()
        look_up = cache(lambda *ids: ledger.originals(ids))
        answer = self._read(options, lambda video_id: original_frames(look_up(video_id).get(video_id, ())))
        return with_originals(answer, look_up)

    def _open_ledger(self) -> "Ledger":
        from flowmark.ledger.folder import Ledger

        try:
            ledger = Ledger.open(str(self._settings.ledger))
            if time.monotonic() > self._known_until:
                self._known, self._known_until = ledger.known_ids(self._key), time.monotonic() + _KNOWN_IDS_SECONDS
        except InputError as error:
            raise UnavailableError(str(error)) from error
        return ledger


def _give_way() -> None:
    """An encoder's many threads would crowd out short requests. Only on Linux does this end with the thread."""
    if sys.platform == "linux":
        os.nice(_MARKING_NICENESS)
