"""How c2pa-python is set up. By default it would fetch any manifest that a file names by its address."""

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from c2pa import Context


def confined_context(timestamp_url: str | None = None) -> "Context":
    """One that can reach the time-stamp server at most. It makes no thumbnail, which would be an unmarked picture."""
    from c2pa import Context

    return Context.from_dict(
        {
            "core": {"allowed_network_hosts": [urlsplit(timestamp_url).netloc] if timestamp_url else []},
            "verify": {"remote_manifest_fetch": False, "ocsp_fetch": False, "verify_after_sign": True},
            "builder": {"thumbnail": {"enabled": False}},
        }
    )
