"""The HTTP service. Only `deployment`, `launch` and `proxy` know about Ray Serve."""
