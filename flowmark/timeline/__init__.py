"""From each frame's index chips to a list of edits and a verdict."""
