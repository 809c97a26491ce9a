"""Reading a copy against its original, which takes the picture out as noise and lays the trace layer bare."""

from flowmark.tracing.trace import Mark, Traced, trace_pictures

__all__ = ["Mark", "Traced", "trace_pictures"]
