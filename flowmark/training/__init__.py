"""Losses, distortions, curriculum and the optimisation step. Nothing here needs Ray."""
