"""What Serve's proxies call as they start, to keep files out of memory. Serve configs name it by this path."""

from pipelines.ray_internals import pace_transfers

pace = pace_transfers

CONTROLLER_OPTIONS = {"runtime_env": {"env_vars": {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}:pace"}}}
"""Proxies inherit this from Serve's controller."""
