"""Invisible video watermarking."""
