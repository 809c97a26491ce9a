"""The work on one upload. It runs in a worker's process, where a decoder can crash or hang without harm."""

import os
import secrets
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2

from flowmark.detection import detect
from flowmark.embedding import embed
from flowmark.errors import FlowMarkError, InputError
from flowmark.keys import hide_keys
from flowmark.ledger import check_labels
from flowmark.media.containers.naming import own_suffix
from flowmark.reports.detection_page import detection_page
from flowmark.reports.page import report_page
from flowmark.signing import keep_manifest
from flowmark.storage.files import sha256_of
from flowmark.verification import verify
from pipelines.isolation import Report, ReportingModel
from pipelines.service.access import Credentials
from pipelines.service.ledgers import ServiceLedgers
from pipelines.service.models import ServedModel
from pipelines.service.prefixes import Prefixes
from pipelines.service.schemas import DetectOptions, EmbedOptions, VerifyOptions
from pipelines.service.settings import Settings

UPLOAD = Path("the upload")  # The library's messages call a file by its name.
_MARKING_NICENESS = 5

Options = EmbedOptions | DetectOptions | VerifyOptions


@dataclass(frozen=True)
class Upload:
    """A file in `folder`, and what is asked about it."""

    options: Options
    folder: Path
    model: ServedModel


class UploadWork:
    def __init__(self, report: Report, settings: Settings, credentials: Credentials, model_folder: Path) -> None:
        cv2.setNumThreads(1)
        self._report, self._settings, self._keys = report, settings, credentials.keys
        self._credentials = credentials
        self._model = ReportingModel(model_folder, settings.device, report)
        self._ledgers = ServiceLedgers(settings)

    def ready(self) -> None:
        """Calling this starts the process."""

    def run(self, upload: Upload) -> dict[str, Any]:
        if upload.model.folder != self._model.folder:
            with _service_at_fault():
                self._model = ReportingModel(upload.model.folder, self._settings.device, self._report)
        with chdir(upload.folder):
            if not isinstance(upload.options, EmbedOptions):
                return self._read(upload.options)
            with ThreadPoolExecutor(1, initializer=_give_way) as thread:
                return thread.submit(self._embed, upload.options, upload.model.uri).result()

    def _embed(self, options: EmbedOptions, model_uri: str | None) -> dict[str, Any]:
        labels, ledger = check_labels(options.labels, self._keys[0]), self._ledgers.written
        if labels and not ledger:
            raise InputError("Labels are kept only in a ledger, and the service was started without one.")
        suffix = f".{options.container}" if options.container else own_suffix(UPLOAD)
        if suffix is None:
            raise InputError("The upload's format cannot be written. Add container=mkv, or for a still container=png.")
        output = Path(f"marked{suffix}")
        result = embed(
            UPLOAD,
            output,
            id=options.id,
            strength=options.strength,
            encoding=options.encoding,
            overwrite=True,
            key=self._keys[0],
            model=self._model,
            ledger=False,
            signer=self._credentials.signer_if(options.sign),
            on_frame=self._report,
        )
        if ledger:
            request = f"upload://{secrets.token_hex(8)}"  # Neither file is kept, so these name no storage.
            row = result.row(
                source=f"{request}/{hide_keys(options.name)}",
                source_sha256=sha256_of(UPLOAD),
                output=f"{request}/{output}",
                output_sha256=sha256_of(output),
                labels=labels,
                model_uri=model_uri,
            )
            if result.manifest:
                keep_manifest(ledger.location, str(row.output_sha256), result.manifest)
            ledger.append([row])
            ledger.tidy()
        return result.as_json() | {"output": output.name}

    def _read(self, options: DetectOptions | VerifyOptions) -> dict[str, Any]:
        with _service_at_fault():
            (ledgers := self._ledgers.snapshot()).check_keys(self._keys)
        common: dict[str, Any] = {"expect": options.expect, "key": self._keys, "ledger": ledgers, "model": self._model}
        # Checked again at the last moment, since links may have changed while the upload waited.
        prefixes = Prefixes.of(self._settings)
        original = None if options.original is None else prefixes.for_reading(options.original)
        if isinstance(options, DetectOptions):
            found = detect(
                UPLOAD,
                original=False if options.no_original else original,
                may_open=prefixes.may_read,
                scan_all=options.scan_all,
                region=options.box,
                on_frame=self._report,
                **common,
            )
            verdict = "found" if found.found else "undetermined" if found.undetermined else "unmarked"
            if options.report:
                return {"verdict": verdict, "page": detection_page(found, UPLOAD, expect=options.expect)}
            return {"verdict": verdict, "json": asdict(found)}
        result = verify(UPLOAD, original=original, original_frames=options.frames, on_frame=self._report, **common)
        if options.report:
            return {"verdict": result.verdict, "page": report_page(result, UPLOAD)}
        return {"verdict": result.verdict, "json": asdict(result)}


@contextmanager
def _service_at_fault() -> Iterator[None]:
    """The library calls a bad model or ledger its caller's mistake. Here the operator chose them, not the client."""
    try:
        yield
    except InputError as error:
        raise FlowMarkError(str(error)) from error


def _give_way() -> None:
    """An encoder's many threads would crowd out short requests. Only on Linux does this end with the thread."""
    if sys.platform == "linux":
        os.nice(_MARKING_NICENESS)
