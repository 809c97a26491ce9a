"""What a file is searched for: keys, the IDs expected or known, and the ledgers that hold more."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from flowmark.format.payload import Code, KnownIds, parse_id
from flowmark.keys import Key, KeySources, resolve_keys
from flowmark.ledger import Ledgers, LedgerSource, open_ledgers

Expected = str | Sequence[str] | None
Known = KnownIds | Sequence[str | KnownIds]
"""IDs as text are tried under every key, and a `KnownIds` under its own."""


@dataclass(frozen=True)
class Search:
    keys: Sequence[Key]
    expected: Sequence[str]
    """If there are any, the question is whether the file carries one of them, and no other list is tried."""
    known: Sequence[str | KnownIds]
    ledgers: Ledgers

    @classmethod
    def of(cls, key: KeySources, expect: Expected = None, known: Known = (), ledger: LedgerSource = False) -> "Search":
        expected = _parsed(() if expect is None else expect)
        keys, ledgers = resolve_keys(key), open_ledgers(ledger)
        ledgers.check_keys(keys)
        return cls(keys, expected, [known] if isinstance(known, KnownIds | str) else known, ledgers)

    @cached_property
    def places(self) -> dict[str, int]:
        """Of each key among `keys`, by its fingerprint."""
        return {key.fingerprint: place for place, key in enumerate(self.keys)}

    @cached_property
    def codes(self) -> list[Code]:
        return [Code(key) for key in self.keys]

    @cached_property
    def named(self) -> list[KnownIds]:
        """The IDs that the caller gave, under each key."""
        given = self.expected or self.known
        ids = _parsed([each for each in given if isinstance(each, str)])
        coded = [each for each in given if isinstance(each, KnownIds) and each.key_fingerprint in self.places]
        return [*coded, *(KnownIds(code, ids) for code in self.codes if ids)]

    @cached_property
    def lists(self) -> list[KnownIds]:
        """Those, and the ledgers' IDs under each key. A large ledger takes time to read, so ask only when needed."""
        recorded = [] if self.expected else [self.ledgers.known_ids(key) for key in self.keys]
        return [*self.named, *(ids for ids in recorded if ids)]


def _parsed(ids: str | Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(parse_id, [ids] if isinstance(ids, str) else ids)))
