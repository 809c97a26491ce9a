"""Holding a copy against its original: aligned in time, space and colour, then judged."""
