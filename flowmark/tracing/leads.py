"""The few of a ledger's IDs that a faint tile favours. A lead proves nothing; it only says which original to open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowmark.format.payload import WORD_BITS, signs
from flowmark.keys import Key
from flowmark.reading.search import Search

LEAD_CHANCE = 0.1
"""Up to this share of unmarked files gives a lead, whatever the size of the ledger."""
_MOST_STRETCHES = 16

Stretch = tuple[int, int, np.ndarray]
"""Its first frame, the one after its last, and its soft bits [key, bit]."""


@dataclass(frozen=True)
class Lead:
    id: str
    key: Key
    chance: float
    """That an unmarked file gives one as good."""
    frames: range
    """Where the tile shows it best."""


def find_leads(unclaimed: Sequence[Stretch], search: Search) -> list[Lead]:
    """From the stretches that no ID explains, together and one by one. The likeliest comes first."""
    if not unclaimed or not search.ledgers:
        return []
    soft = np.stack([bits for *_, bits in unclaimed])
    lists = [(place, known) for place, key in enumerate(search.keys) if (known := search.ledgers.known_ids(key))]
    leads = []
    for place, known in lists:
        words, pilots = soft[:, place, :WORD_BITS], soft[:, place, WORD_BITS:]
        likeliest = np.argsort(-pilots.sum(1))[: _MOST_STRETCHES if len(words) > 1 else 0]
        for bits, tries in [(words.sum(0), 1), *((words[n], len(likeliest)) for n in likeliest)]:
            video_id = known.best_fit(bits)
            word = signs(search.codes[place].word(video_id))
            agreement = bits @ word / (np.linalg.norm(bits) + 1e-12)
            # Half of the chance is the sum's, and half the single stretches'.
            chance = math.erfc(agreement / math.sqrt(2)) * len(known.ids) * len(lists) * tries
            if chance < LEAD_CHANCE:
                start, end, _ = unclaimed[int((words @ word).argmax())]
                leads.append(Lead(video_id, search.keys[place], chance, range(start, end)))
    return sorted(leads, key=lambda lead: lead.chance)
