"""All that a worker does with a file's contents. It runs in the worker's child process, on local paths."""

import re
from pathlib import Path

import cv2

from flowmark.detection import Detection, detect
from flowmark.embedding import Embedded, embed
from flowmark.errors import InputError
from flowmark.format.payload import KnownIds
from flowmark.keys import Key
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.containers.naming import own_suffix
from flowmark.media.errors import NotMediaError, NoVideoTrackError
from flowmark.media.reader import header_frame_count, video_tracks
from flowmark.media.stills.writing import STILL_SUFFIXES
from flowmark.media.writing.encoders import Encoding
from pipelines.archive.request import mirrored_name, suffix_of
from pipelines.isolation import Report, ReportingModel

# Pictures and video under these names must never pass for documents, although they cannot be marked.
_OTHER_MEDIA = re.compile(
    r"\.(jxl|jp2|j2[ck]|jpe|jfif|psd|exr|dpx|cin|tga|p[bgp]m|dng|cr[23]|nef|arw|raf|orf|rw2"
    r"|r3d|braw|ari|crm|yuv|qt|f4v|3g2|asf|divx|m2t|mod|tod|insv|lrv|swf|m3u8|mpd)"
)


class Child:
    def __init__(
        self, report: Report, model_folder: Path, device: str, keys: list[Key], known: tuple[KnownIds, ...]
    ) -> None:
        cv2.setNumThreads(1)
        self._report, self._keys, self._known = report, keys, known
        self._frames, self._expected_frames = 0, 0
        self._model = ReportingModel(model_folder, device, self._show_progress)

    def is_media(self, path: Path, name: str) -> bool:
        """Whether the file is a video or still, or was meant to be one."""
        suffix = suffix_of(name)
        named_so = (
            suffix in CONTAINERS | STILL_SUFFIXES or mirrored_name(name) != name or _OTHER_MEDIA.fullmatch(suffix)
        )
        try:
            video_tracks(path)
        except NoVideoTrackError:
            return bool(named_so) and suffix != ".ogg"  # Most Ogg files are sound.
        except NotMediaError:
            return bool(named_so) and not name.startswith("._")  # macOS keeps a file's attributes under its name.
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
            key=self._keys[0],
            ledger=False,
            model=self._model,
            on_frame=self._count_frame,
        )

    def detect(self, path: Path, scan_all: bool) -> Detection:
        return detect(path, known=self._known, scan_all=scan_all, key=self._keys, ledger=False, model=self._model)

    def _count_frame(self) -> None:
        self._frames += 1
        self._show_progress()

    def _show_progress(self) -> None:
        self._report(self._frames, min(self._frames / self._expected_frames, 1) if self._expected_frames else 0)
