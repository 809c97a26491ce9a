"""All that a worker does with a file's contents. It runs in the worker's child process, on local paths."""

import re
from pathlib import Path

import cv2
import numpy as np

from flowmark.detection import Detection, detect
from flowmark.embedding import Embedded, embed
from flowmark.errors import DamagedMediaError, InputError
from flowmark.format.payload import KnownIds
from flowmark.keys import Key
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.containers.naming import own_suffix
from flowmark.media.reader import header_frame_count, video_tracks
from flowmark.media.stills.writing import STILL_SUFFIXES
from flowmark.media.writing.encoders import Encoding
from flowmark.model.runtime import Decoded, Model
from pipelines.archive.request import mirrored_name, suffix_of
from pipelines.isolation import Report

# Pictures and video under these names must never pass for documents, although they cannot be marked.
_OTHER_MEDIA = re.compile(
    r"\.(heic|heif|jxl|jp2|j2[ck]|jpe|jfif|apng|psd|exr|dpx|cin|tga|p[bgp]m|dng|cr[23]|nef|arw|raf|orf|rw2"
    r"|r3d|braw|ari|crm|yuv|vob|qt|f4v|3g2|asf|divx|m2t|mod|tod|insv|lrv|swf|m3u8|mpd)"
)


class MediaWork:
    def __init__(
        self, report: Report, model_folder: Path, device: str, key: Key, known: KnownIds | tuple[()] = ()
    ) -> None:
        cv2.setNumThreads(1)
        self._report, self._key, self._known = report, key, known
        self._frames, self._expected_frames = 0, 0
        self._model = ReportingModel(model_folder, device, self._show_progress)

    def is_media(self, path: Path, name: str) -> bool:
        """Whether the file is a video or still, or was meant to be one."""
        try:
            video_tracks(path)
        except InputError as error:
            suffix = suffix_of(name)
            named_so = suffix in CONTAINERS | STILL_SUFFIXES or mirrored_name(name) != name
            if name.startswith("._") or (suffix == ".ogg" and "no video track" in str(error)):
                return False  # macOS keeps a file's attributes under its name, and most Ogg files are sound.
            return named_so or bool(_OTHER_MEDIA.fullmatch(suffix)) or isinstance(error, DamagedMediaError)
        return True

    def embed(
        self, source: Path, folder: Path, suffix: str, video_id: str, strength: float, encoding: Encoding
    ) -> tuple[Path, Embedded]:
        """If the output's `suffix` does not choose a format, the source's own is kept."""
        chosen = suffix if suffix in CONTAINERS | STILL_SUFFIXES else own_suffix(source)
        if chosen is None:
            raise InputError("Its format cannot be written; in a manifest, give it an output ending in .mkv or .png")
        written = folder / f"marked{chosen}"
        self._frames, self._expected_frames = 0, header_frame_count(source) or 0
        return written, embed(
            source,
            written,
            id=video_id,
            strength=strength,
            encoding=encoding,
            overwrite=True,
            key=self._key,
            model=self._model,
            on_frame=self._count_frame,
        )

    def detect(self, path: Path, scan_all: bool) -> Detection:
        return detect(path, known=self._known, scan_all=scan_all, key=self._key, model=self._model)

    def _count_frame(self) -> None:
        self._frames += 1
        self._show_progress()

    def _show_progress(self) -> None:
        self._report(self._frames, min(self._frames / self._expected_frames, 1) if self._expected_frames else 0)


class ReportingModel(Model):
    """Reading has no call for each frame, but it keeps asking the decoder network."""

    def __init__(self, folder: Path, device: str, on_decode: Report) -> None:
        super().__init__(folder, device)
        self._on_decode = on_decode

    def decode(self, grids: np.ndarray) -> Decoded:
        self._on_decode()
        return super().decode(grids)
