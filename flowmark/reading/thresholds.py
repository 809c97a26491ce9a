"""How much agreement each decision needs. None of these can name an ID: only the false-alarm bound does that.

An *agreement* is the correlation of what was read with a word or with a frame's index, in standard deviations. It is
standard normal where they are absent. It cannot pass the root of the number of signs: 10.6 for a word, 11.3 for an
index.
"""

SHOWN = 3.0
"""Chance reaches it once in 740. For a single question with one candidate: below it, that candidate is absent."""
CARRIED = 4.0
"""Once in 32,000. For a question that is put to every sample or frame of a long file."""
STANDS_OUT = 4.6
"""The best of all 65,536 indices reaches it by chance in one frame of 8, so it is worth following up, and no more."""
SHOWN_WHEN_FITTED = 5.0
"""For a sample whose pose was fitted to the word's own pattern, which gives one without a mark about 2."""
PLAIN = 6.0
"""Once in a billion, so not by chance even among all 65,536 indices. Nothing is gained by reading more closely."""
LOUD = 9.0
"""Where a sample reads this well, codec noise cannot bring another of the same block under CARRIED."""

PILOT_SLACK = 2.5
"""A search is skipped when the pilot lies this far under what the faintest provable mark would give it.

A marked reading's pilot varies by at most 0.87, so under 1 in 400 of the very faintest marks is passed over.
"""
