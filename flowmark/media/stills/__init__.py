"""Stills and animated pictures, with their depth and metadata."""
