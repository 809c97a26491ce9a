"""The robustness protocol and the quality metrics."""

from typing import Any

Figures = dict[str, Any]
"""Figures by name, as they go into a table or a JSON file."""

FAMILIES = (
    *("quality", "clean", "valuemetric", "geometric", "compression", "combined", "extra"),
    *("temporal", "reframed", "reposted", "excerpt", "attacked", "whole"),
)
"""The parts of the protocol that can be run by themselves. The last five are of copies from the wild."""
