"""What an unfinished scan has read so far. It is dropped at the end, since ledgers grow and findings go stale."""

import hashlib
import json
import logging
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flowmark.errors import InputError
from flowmark.storage.location import Location, data_folder
from pipelines.archive.worklist import ListedFile, Worklist, WorkResult

FORMAT = 1
_MOST_UNSAVED_SECONDS = 60


class ScanState:
    def __init__(self, home: Location | None, question: object) -> None:
        """Scans share results only if their `question`, which holds all that a result depends on, is the same."""
        self._home, self._name = home, f"scan-{hashlib.sha256(json.dumps(question).encode()).hexdigest()[:32]}"
        self._unsaved: list[list[object]] = []
        self._started = self._saved = time.monotonic()
        self._warned = False

    @property
    def folder(self) -> Location:
        return (self._home or Location.parse(data_folder() / "scans")) / self._name

    def restore(self, worklist: Worklist) -> int:
        """Give the unchanged files their earlier results, and say how many they are."""
        waiting = worklist.waiting_totals()[0]
        with self._warning():
            for entry in self.folder.files():
                worklist.execute("CREATE INDEX IF NOT EXISTS by_source ON files (source)")
                stored = (self.folder / entry.name).read_json()
                if stored["format"] != FORMAT:
                    raise InputError(f"{self.folder} has format {stored['format']}; this release reads {FORMAT}.")
                for source, version, status, error, details in stored["results"]:
                    worklist.execute(
                        "UPDATE files SET status = ?, error = ?, details = ? "
                        "WHERE source = ? AND version = ? AND status IS NULL",
                        (status, error, json.dumps(details), source, version),
                    )
        return waiting - worklist.waiting_totals()[0]

    def add(self, finished: Iterable[tuple[ListedFile, WorkResult]]) -> None:
        """Files without an answer are tried again. Saves grow rarer as the scan goes on, so that they stay few."""
        self._unsaved += (
            [file.source.uri, file.version, result.status, result.error, result.details]
            for file, result in finished
            if result.status not in ("failed", "undetermined")
        )
        now = time.monotonic()
        if now - self._saved > min((now - self._started) / 20, _MOST_UNSAVED_SECONDS):
            self.save()

    def save(self) -> None:
        if self._unsaved:
            self._saved = time.monotonic()
            with self._warning():
                (self.folder / f"{secrets.token_hex(8)}.json").write_json({"format": FORMAT, "results": self._unsaved})
                self._unsaved = []

    def drop(self) -> None:
        with self._warning():
            self.folder.delete_folder()

    @contextmanager
    def _warning(self) -> Iterator[None]:
        """The scan itself needs none of this."""
        try:
            yield
        except (OSError, InputError) as error:
            if not self._warned:
                logging.getLogger(__name__).warning(
                    "This scan cannot be resumed; --state names another place. %s", error
                )
            self._warned = True
