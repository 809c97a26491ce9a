"""Rewriting a long video as parts that are encoded apart, and joined without being encoded again."""
