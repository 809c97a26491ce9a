"""The three stages on Ray Train."""
