"""What Serve's proxies call as they start, to keep uploads out of memory. Serve configs name it by this path."""

from pipelines.ray_internals import pace_uploads

pace = pace_uploads

CONTROLLER_OPTIONS = {"runtime_env": {"env_vars": {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}:pace"}}}
"""Proxies inherit this from Serve's controller."""
