"""What docs/format.md specifies: carriers, payload, frame index and trace layer."""
