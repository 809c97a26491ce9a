"""The robustness protocol and the quality metrics."""

from typing import Any

Figures = dict[str, Any]
"""Figures by name, as they go into a table or a JSON file."""
