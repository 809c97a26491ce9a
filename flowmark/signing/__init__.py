"""Content Credentials (C2PA): signing a marked copy, and finding its manifest again from the ID."""

from flowmark.signing.manifests import Credentials, describe_credentials, keep_manifest, kept_credentials
from flowmark.signing.signer import Signer, check_signable

__all__ = ["Credentials", "Signer", "check_signable", "describe_credentials", "keep_manifest", "kept_credentials"]
