"""The robustness protocol and the quality metrics."""

from typing import Any

Row = dict[str, Any]
"""Figures by name, as they go into a table or a JSON file."""
