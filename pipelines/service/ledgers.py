"""The ledgers that a service writes and consults."""

from flowmark.ledger import Ledger, Ledgers, ledger_for_writing
from flowmark.storage.location import Location
from pipelines.service.settings import Settings


class ServiceLedgers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.written = None if settings.no_ledger else ledger_for_writing(next(iter(settings.ledger), None))
        self._others = [Ledger.open(name) for name in settings.ledger[1:]]

    @property
    def all(self) -> list[Ledger]:
        return [self.written, *self._others] if self.written else []

    @property
    def central(self) -> Location | None:
        """Where batches record, in place of their destinations."""
        return self.all[0].location if self._settings.ledger else None

    def snapshot(self) -> Ledgers:
        return Ledgers(self.all, named=bool(self._settings.ledger))
