"""The record of every marking, which leads from an ID to its original."""

from flowmark.ledger.folder import Ledger, default_location, ledger_for_writing
from flowmark.ledger.rows import Row, check_labels
from flowmark.ledger.tracing import Ledgers, LedgerSource, open_ledgers

__all__ = [
    "Ledger",
    "LedgerSource",
    "Ledgers",
    "Row",
    "check_labels",
    "default_location",
    "ledger_for_writing",
    "open_ledgers",
]
