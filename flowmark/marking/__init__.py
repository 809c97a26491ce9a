"""Putting the mark into frames."""
