"""Marking and scanning many files on Ray Data."""
