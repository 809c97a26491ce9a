"""`flowmark scan`: `detect` on many suspect files, with the workers that mark an archive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from flowmark.errors import InputError
from flowmark.keys import Key
from flowmark.ledger import Ledgers, LedgerSource, Row, open_ledgers
from flowmark.ledger.rows import storable
from flowmark.masters import open_large
from flowmark.media.reader import video_tracks
from flowmark.model.runtime import Model
from flowmark.reading.samples import Region
from flowmark.signing import kept_credentials
from flowmark.storage.atomic import atomic_output
from flowmark.storage.attributes import Attributes
from flowmark.storage.files import check_output
from flowmark.storage.listing import state_of
from flowmark.storage.location import Location
from flowmark.text import write_csv
from pipelines.archive.dispatcher import RunProgress
from pipelines.archive.manifest import LABEL_PREFIX
from pipelines.archive.pool import Pool
from pipelines.archive.request import suffix_of
from pipelines.archive.scan_state import ScanState
from pipelines.archive.slots import OnProgress
from pipelines.archive.worker import LocalSource, Work, Worker
from pipelines.archive.worklist import ListedFile, Worklist, WorkResult, identity


@dataclass(frozen=True)
class Finding:
    """A file that carries several IDs has a finding for each."""

    file: str
    status: str
    """found, unmarked, undetermined, failed or ignored. Only a file read without damage can be unmarked."""
    id: str | None = None
    false_alarm: float | None = None
    original: str | None = None
    """The source that was marked with this ID, if a ledger has it."""
    output: str | None = None
    error: str | None = None
    """Why the file, or part of it, could not be read."""
    key_fingerprint: str | None = None
    read_from: str | None = None
    """As `Mark.source`."""
    compared_with: str | None = None
    """The original against which it was read."""
    credentials: str | None = None
    """The kept manifest with which that copy was issued."""
    page: str | None = None
    notes: str | None = None
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Question:
    """What is asked about each file. The first three are as for `detect`."""

    scan_all: bool = False
    original: Location | Literal[False] | None = None
    region: Region | None = None
    pages: Location | None = None
    """A folder for a page of evidence on each file that has a mark."""


@dataclass(frozen=True, kw_only=True)
class ScanningWork(Work):
    question: Question
    ledgers: tuple[Location, ...]

    def handle(self, worker: Worker, file: ListedFile, source: LocalSource) -> WorkResult:
        options = dict(vars(self.question))
        pages, page = options.pop("pages"), None
        draft = pages and source.scratch / "page.html"
        found = worker.ask_child("detect", source.path, file.source.uri, self.ledgers, options, draft)
        if pages and found.marks:
            check_output(page := pages / f"{file.output}.html", [file.source])
            page.upload(draft, Attributes({"content_type": "text/html"}))
        damage = found.damage and storable(found.damage)
        if damage and not found.marks:
            return WorkResult("failed", f"No mark was found in what could be read. {damage}")
        marks = [
            {
                "id": mark.id,
                "false_alarm": mark.false_alarm,
                "key_fingerprint": mark.key_fingerprint,
                "read_from": mark.source,
                "compared_with": mark.compared_with and mark.compared_with.uri,
                "page": page and page.uri,
            }
            for mark in found.marks
        ]
        status = "found" if marks else "undetermined" if found.undetermined else "unmarked"
        return WorkResult(status, damage, {"marks": marks, "notes": storable(" ".join(found.notes)) or None})


@dataclass(frozen=True)
class Scanned:
    findings: list[Finding]
    resumed: int
    """How many files an interrupted scan had read already."""


_PLAIN_QUESTION = Question()


def scan(
    files: Location,
    keys: list[Key],
    model: Model,
    ledger: LedgerSource,
    pool: Pool,
    on_progress: OnProgress | None = None,
    *,
    question: Question = _PLAIN_QUESTION,
    report: Location | None = None,
    state: Location | None = None,
    redo: bool = False,
) -> Scanned:
    """After any interruption, call this again. What has been read so far is kept under `state`, unless `redo`."""
    ledgers = open_ledgers(ledger)
    ledgers.check_keys(keys)
    known = tuple(each for key in keys if (each := ledgers.known_ids(key)))
    work = ScanningWork(keys=keys, known=known, question=question, ledgers=tuple(ledgers.locations))
    original_version = _check_question(question)
    used = [[key.fingerprint for key in keys], model.fingerprint, [each.uri for each in ledgers.locations]]
    kept = ScanState(state, [files.uri, *used, repr(question), original_version, version("flowmark-video")])

    def follow(progress: RunProgress) -> None:
        kept.add(progress.finished)
        if on_progress:
            on_progress(progress)

    with Worklist.temporary() as worklist:
        worklist.fill(files, exclude=state)
        if report:
            _check_report(report, worklist)
        if redo:
            kept.drop()
        resumed = kept.restore(worklist)
        try:
            pool.run(worklist, work, model.folder, follow)
        finally:
            kept.save()
        results = [(file.source.uri, result) for file, result in worklist.results()]
    ids = {mark["id"] for _, result in results for mark in result.details.get("marks", ())}
    originals = {key.fingerprint: ledgers.originals(ids, key) for key in keys}
    findings = []
    for file, result in results:
        whole = Finding(file, result.status, error=result.error, notes=result.details.get("notes"))
        marks = (replace(whole, **mark) for mark in result.details.get("marks", ()))
        findings += [_traced(each, originals[str(each.key_fingerprint)], ledgers) for each in marks] or [whole]
    if report:
        _write_report(findings, report)
    kept.drop()
    return Scanned(findings, resumed)


def _check_question(question: Question) -> str | None:
    """Before the work, or every file would fail for it. Gives the version of the original, if one is named."""
    if question.pages:
        check_output(question.pages / "page.html")
        if question.pages.is_file():
            raise InputError(f"{question.pages} is a file; the pages need a folder.")
    if not question.original:
        return None
    if (state := state_of(question.original)).problem:
        raise InputError(f"The original {question.original} {state.problem}.")
    with open_large(question.original, lambda: None) as original:
        video_tracks(original)
    return state.version


def _traced(finding: Finding, originals: Mapping[str, list[Row]], ledgers: Ledgers) -> Finding:
    if not (rows := originals.get(str(finding.id))):
        return finding
    credentials = next((each.uri for each in kept_credentials(ledgers.locations, rows)), None)
    return replace(
        finding, original=rows[0].source, output=rows[0].output, labels=rows[0].labels, credentials=credentials
    )


def _check_report(report: Location, worklist: Worklist) -> None:
    """Before the work, not after. A scanned folder may hold the last scan's report, which is replaced."""
    if suffix_of(report.name) != ".csv" or (report.is_local and not Path(report.parent.path or "/").is_dir()):
        raise InputError(f"The report must be a .csv file in an existing folder, unlike {report}.")
    query = "SELECT source FROM files WHERE identity(source) = ? AND NOT (? AND source LIKE '%.csv')"
    same = (existing := identity(report.uri)) and worklist.execute(query, (existing, bool(worklist.root))).fetchone()
    check_output(report, [Location(same[0])] if same else [worklist.manifest] if worklist.manifest else [])


def _write_report(findings: Sequence[Finding], report: Location) -> None:
    """For a spreadsheet, which would take a bare ID for a number."""
    columns = [column.name for column in fields(Finding) if column.name != "labels"]
    labels = sorted({name for finding in findings for name in finding.labels})

    def cells(finding: Finding) -> list[object]:
        values = vars(finding) | {"id": finding.id and f"0x{finding.id}"}
        return [*(values[column] for column in columns), *map(finding.labels.get, labels)]

    with atomic_output([], report, overwrite=True) as draft:
        write_csv(draft, [*columns, *(LABEL_PREFIX + name for name in labels)], map(cells, findings))
