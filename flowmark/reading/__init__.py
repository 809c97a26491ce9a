"""From pictures to a verdict: geometry, the word, and the frame index."""
