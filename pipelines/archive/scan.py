"""`flowmark scan`: `detect` on many suspect files, with the workers that mark an archive."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from pathlib import Path

from flowmark.errors import InputError
from flowmark.keys import Key
from flowmark.ledger import LedgerSource, open_ledgers
from flowmark.ledger.rows import storable
from flowmark.model.runtime import Model
from flowmark.storage.atomic import atomic_output
from flowmark.storage.files import check_output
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
    """found, unmarked, failed or ignored. Only a file that was read without damage can be unmarked."""
    id: str | None = None
    false_alarm: float | None = None
    original: str | None = None
    """The source that was marked with this ID, if a ledger has it."""
    output: str | None = None
    error: str | None = None
    """Why the file, or part of it, could not be read."""
    key_fingerprint: str | None = None
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ScanningWork(Work):
    scan_all: bool

    def handle(self, worker: Worker, file: ListedFile, source: LocalSource) -> WorkResult:
        found = worker.ask_child("detect", source.path, self.scan_all)
        marks = {segment.id: (segment.false_alarm, segment.key_fingerprint) for segment in found.segments}
        if found.found:
            marks[found.id] = (found.false_alarm, found.key_fingerprint)
        damage = found.damage and storable(found.damage.replace(str(source.path), file.source.uri))
        if damage and not marks:
            return WorkResult("failed", f"No mark was found in what could be read. {damage}")
        return WorkResult("found" if marks else "unmarked", damage, {"marks": marks})


@dataclass(frozen=True)
class Scanned:
    findings: list[Finding]
    resumed: int
    """How many files an interrupted scan had read already."""


def scan(
    files: Location,
    keys: list[Key],
    model: Model,
    ledger: LedgerSource,
    pool: Pool,
    on_progress: OnProgress | None = None,
    *,
    scan_all: bool = False,
    report: Location | None = None,
    state: Location | None = None,
    redo: bool = False,
) -> Scanned:
    """After any interruption, call this again. What has been read so far is kept under `state`, unless `redo`."""
    ledgers = open_ledgers(ledger)
    ledgers.check_keys(keys)
    known = tuple(each for key in keys if (each := ledgers.known_ids(key)))
    used = [[key.fingerprint for key in keys], model.fingerprint, [each.uri for each in ledgers.locations]]
    kept = ScanState(state, [files.uri, *used, scan_all, version("flowmark-video")])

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
            pool.run(worklist, ScanningWork(keys=keys, known=known, scan_all=scan_all), model.folder, follow)
        finally:
            kept.save()
        results = [(file.source.uri, result, result.details.get("marks", {})) for file, result in worklist.results()]
    ids = {video_id for *_, marks in results for video_id in marks}
    originals = {key.fingerprint: ledgers.originals(ids, key) for key in keys}
    findings = []
    for file, result, marks in results:
        if not marks:
            findings.append(Finding(file, result.status, error=result.error))
        for video_id, (false_alarm, key) in marks.items():
            row = next(iter(originals[key].get(video_id, ())), None)
            original, output, labels = (row.source, row.output, row.labels) if row else (None, None, {})
            findings.append(Finding(file, "found", video_id, false_alarm, original, output, result.error, key, labels))
    if report:
        _write_report(findings, report)
    kept.drop()
    return Scanned(findings, resumed)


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
