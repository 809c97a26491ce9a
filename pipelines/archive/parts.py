"""A long file as tasks for the whole pool: one surveys it, many mark a part each, and one joins each copy.

They share nothing but the parts kept in the destination, so any of them can be killed and run again.
"""

import logging
import secrets
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import cast

from flowmark.embedding import BOOSTS
from flowmark.errors import FlowMarkError, UnreadableMarkError
from flowmark.masters import PART_SECONDS, JoinedCopy, Master, PartedCopy, Survey
from flowmark.media.parts.cutting import IndivisibleError, Part
from flowmark.media.parts.part_file import BrokenPartError
from flowmark.media.stills.writing import STILL_SUFFIXES
from flowmark.storage.listing import PARTS_FOLDER
from flowmark.storage.location import Location
from pipelines.archive.child import Headers
from pipelines.archive.marking import Copy, MarkingWork
from pipelines.archive.request import suffix_of
from pipelines.archive.worker import MOST_SHARING, Beginning, Outcome, PreemptedError, Task, Worker, each_whole
from pipelines.archive.worklist import ListedFile, Worklist, WorkResult
from pipelines.isolation import Isolated, KilledError, StartError

_MOST_REPAIRS = 2
_HEADER_SECONDS = 60
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PartedWork(MarkingWork):
    @property
    def seconds(self) -> float:
        return PART_SECONDS if self.part_seconds is None else self.part_seconds

    def units(self, worklist: Worklist, most: int) -> int:
        """With fewer files than workers, the largest are opened until one is short, to count their parts."""
        if (units := super().units(worklist, most)) >= most:
            return units
        headers = Isolated(Headers, stall_seconds=_HEADER_SECONDS, on_report=lambda *_: None)
        with closing(headers), closing(worklist.waiting()) as waiting:
            for source, group in groupby(waiting, lambda file: file.source):
                first, *others = group
                if not self._may_cut(first):
                    continue
                try:
                    parts = headers.call("expected_parts", source, suffix_of(first.output), self.encoding, self.seconds)
                except (FlowMarkError, StartError, OSError, MemoryError):  # A worker will say what is wrong.
                    continue
                units += (parts - 1) * (1 + len(others) // MOST_SHARING)
                if parts == 1 or units >= most:
                    break
        return units

    def begin(self, worker: Worker, files: tuple[ListedFile, ...]) -> Outcome:
        suffixes = sorted({suffix_of(file.output) for file in files})
        if len(suffixes) > 1:
            groups = (tuple(file for file in files if suffix_of(file.output) == suffix) for suffix in suffixes)
            return Outcome(then=tuple(map(Beginning, groups)))
        return _Surveying(files).run(worker) if self._may_cut(files[0]) else each_whole(files)

    def remove_empty_parts_folder(self) -> None:
        if self.destination.is_local:
            with suppress(OSError):
                Path(self.destination.path, PARTS_FOLDER).rmdir()

    def _may_cut(self, file: ListedFile) -> bool:
        return bool(self.seconds) and suffix_of(file.output) not in STILL_SUFFIXES


class _Step(Task):
    """Storage is waited for, and a file that turns out not to allow parts goes whole."""

    def run(self, worker: Worker) -> Outcome:
        source, work = self.files[0].source, cast(PartedWork, worker.work)

        def step() -> Outcome:
            work.check_mounted()
            try:
                return self._run(worker, work)
            except IndivisibleError as error:
                _log.warning("%r is marked in a single pass: %s.", source.uri, error)
                return each_whole(self.files)
            except KilledError as error:
                raise PreemptedError from error

        done = worker.judged(source, step)
        if isinstance(done, WorkResult):
            done = Outcome({file.number: done for file in self.files})
        for file in self.files:
            if file.number in done.results:
                worker.record(file, done.results[file.number])
        return done

    @abstractmethod
    def _run(self, worker: Worker, work: PartedWork) -> Outcome: ...


@dataclass(frozen=True)
class _Surveying(_Step):
    boost: int = 0
    """Which of the BOOSTS."""
    repairs: int = 0
    fans_out = True

    def _run(self, worker: Worker, work: PartedWork) -> Outcome:
        source = self.files[0].source
        master = Master.at(source)
        asked = (suffix_of(self.files[0].output), work.encoding, work.seconds)
        if worker.call_child("expected_parts", source, *asked) == 1:
            return each_whole(self.files)
        survey: Survey = worker.call_child("survey", master, *asked, bool(work.signer))
        results, wanted = {}, []
        for file in self.files:
            copy = Copy(work, worker, file, master.version, survey.sha256)
            if result := worker.judged(source, copy.skipped):
                results[file.number] = result
            else:
                wanted.append((file, PartedCopy(copy.video_id, work.strength * BOOSTS[self.boost], copy.parts_folder)))
        if not wanted:
            return Outcome(results)
        files, copies = zip(*wanted, strict=True)
        return Outcome(
            results,
            then=tuple(_MarkingPart(files, survey, part, copies) for part in survey.cutting.parts),
            after=tuple(_Joining((file,), survey, copy, self.boost, self.repairs) for file, copy in wanted),
        )


@dataclass(frozen=True)
class _MarkingPart(_Step):
    survey: Survey
    part: Part
    copies: tuple[PartedCopy, ...]

    @property
    def share(self) -> float:  # type: ignore[override]
        return self.part.frames / self.survey.cutting.frames

    @property
    def fans_out(self) -> bool:  # type: ignore[override]
        return len(self.copies) > 1

    def _run(self, worker: Worker, work: PartedWork) -> Outcome:
        spooled = len(self.copies) > 1 and not self.survey.master.location.is_local
        with worker.scratch(int(2 * self.share * self.files[0].size) if spooled else 0) as scratch:
            return Outcome(frames=worker.call_child("mark_part", self.survey, self.part, self.copies, scratch))


@dataclass(frozen=True)
class _Joining(_Step):
    survey: Survey
    copy: PartedCopy
    boost: int
    repairs: int

    def _run(self, worker: Worker, work: PartedWork) -> Outcome:
        (file,) = self.files
        copy = Copy(work, worker, file, self.survey.master.version, self.survey.sha256)
        if skipped := copy.skipped():
            return Outcome({file.number: skipped})
        self.survey.master.check_unchanged()
        again = _Surveying(self.files, self.boost, self.repairs)
        with self._draft(copy.output) as draft:
            try:
                joined: JoinedCopy = worker.call_child("join", self.survey, self.copy, draft, work.signer)
            except (BrokenPartError, FileNotFoundError):  # Or another run has finished, and cleared the folder.
                if self.repairs == _MOST_REPAIRS:
                    raise
                return Outcome(then=(replace(again, repairs=self.repairs + 1),))
            except UnreadableMarkError:
                if self.boost + 1 < len(BOOSTS):
                    return Outcome(then=(replace(again, boost=self.boost + 1),))
                self.copy.folder.delete_folder()
                raise worker.call_child("never_readable", file.source, copy.output.name) from None
            result = copy.publish(joined.embedded, joined.sha256, partial(joined.publish, copy.output))
        return Outcome({file.number: result})

    @contextmanager
    def _draft(self, output: Location) -> Iterator[Location]:
        """In the destination, since the worker's disk may be far smaller than the copy."""
        if not output.is_local:
            yield self.copy.folder / f"draft-{secrets.token_hex(8)}"
            return
        Path(output.parent.path).mkdir(parents=True, exist_ok=True)
        output.delete_drafts()
        with output.draft("draft") as path:
            yield Location(str(path))
