"""What docs/format.md specifies: carriers, payload and frame index."""
