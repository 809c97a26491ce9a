"""The limit on the mark in smooth areas, where it would show first. Training and `embed` share these numbers."""

CELL = 4
"""Grid samples a side. Smoothness and energy are taken over 3 x 3 cells."""
SMOOTH_LIMIT = 0.55**2
"""Mean squared RGB levels that a smooth area may receive."""
SMOOTH_VARIANCE = 3.0**2
"""Luma variance up to which an area counts as smooth; the limit then rises in proportion."""
