"""The robustness protocol and the quality metrics."""
