"""`flowmark scan`: `detect` on many suspect files, with the workers that mark an archive."""

import csv
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, fields, replace

from flowmark.keys import Key
from flowmark.ledger.folder import Ledger
from flowmark.model.runtime import Model
from flowmark.storage.location import Location
from pipelines.archive.launch import launch
from pipelines.archive.pool import Pool, Progress
from pipelines.archive.worker import Bench, Fetched, Work
from pipelines.archive.worklist import Result, Task, Worklist


@dataclass(frozen=True)
class Finding:
    """A file that carries several IDs has a finding for each."""

    file: str
    status: str
    """found, unmarked, failed or ignored."""
    id: str | None = None
    false_alarm: float | None = None
    original: str | None = None
    """The source that was marked with this ID, if the ledger has it."""
    output: str | None = None
    error: str | None = None
    """Why the file could not be read, or not to its end."""


@dataclass(frozen=True, kw_only=True)
class ScanningWork(Work):
    scan_all: bool

    def handle(self, bench: Bench, task: Task, source: Fetched) -> Result:
        found = bench.child.call("detect", source.path, self.scan_all)
        ids = {segment.id: segment.false_alarm for segment in found.segments}
        if found.found:
            ids[found.id] = found.false_alarm
        damage = found.damage and found.damage.replace(str(source.path), task.source.uri)
        return Result("found" if ids else "unmarked", damage, {"ids": ids})


def scan(
    files: Location,
    key: Key,
    model: Model,
    ledger: Ledger | None,
    pool: Pool,
    on_progress: Callable[[Progress], None] | None = None,
    *,
    scan_all: bool = False,
) -> list[Finding]:
    work = ScanningWork(key=key, known=ledger.known_ids(key) if ledger else (), scan_all=scan_all)
    with Worklist.temporary() as worklist:
        worklist.fill(files, exclude=ledger.location if ledger else None)
        launch(worklist, work, model.folder, pool, on_progress)
        results = list(worklist.results())
    ids = {video_id for _, result in results for video_id in result.details.get("ids", ())}
    originals = ledger.originals(ids) if ledger else {}
    findings = []
    for file, result in results:
        for video_id, false_alarm in (result.details.get("ids") or {None: None}).items():
            rows = originals.get(video_id)
            original, output = (rows[0].source, rows[0].output) if rows else (None, None)
            findings.append(Finding(file, result.status, video_id, false_alarm, original, output, result.error))
    return findings


def write_findings(findings: Iterable[Finding], report: Location) -> None:
    """As CSV for a spreadsheet, which would take a bare ID for a number and some names for formulas."""
    with report.staged() as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file)
        table.writerow(field.name for field in fields(Finding))
        for finding in findings:
            cells = astuple(replace(finding, id=finding.id and f"0x{finding.id}"))
            table.writerow(f"'{cell}" if str(cell).startswith(("=", "+", "-", "@")) else cell for cell in cells)
