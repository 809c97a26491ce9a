"""Certificates that C2PA accepts, and its own validator."""

import io
import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import c2pa
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec


def issue(folder, key=None, days_left=30):
    root_key, key = ec.generate_private_key(ec.SECP256R1()), key or ec.generate_private_key(ec.SECP256R1())

    def certificate(name, its_key, *extensions):
        end = datetime.now(UTC) + timedelta(days_left)
        builder = x509.CertificateBuilder(
            *(x509.Name.from_rfc4514_string(f"CN={each},O=Example") for each in ("Example Root", name)),
            its_key.public_key(),
            x509.random_serial_number(),
            end - timedelta(60),
            end,
        )
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(its_key.public_key()), False)
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(root_key.public_key()), False
        )
        for extension in extensions:
            builder = builder.add_extension(extension, True)
        return builder.sign(root_key, hashes.SHA256()).public_bytes(forms.Encoding.PEM)

    files = SimpleNamespace(root=folder / "root.pem", chain=folder / "chain.pem", key=folder / "key.pem")
    issuing, signing = x509.KeyUsage(*[False] * 5, True, *[False] * 3), x509.KeyUsage(True, *[False] * 8)
    email = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.EMAIL_PROTECTION])
    files.root.write_bytes(certificate("Example Root", root_key, x509.BasicConstraints(True, None), issuing))
    files.chain.write_bytes(certificate("Example Studio", key, x509.BasicConstraints(False, None), signing, email))
    files.key.write_bytes(key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()))
    return files


def validated(data, certificates):
    """The manifest store in a file's bytes. Its `validation_state` is Trusted if all is well."""
    settings = {"trust": {"trust_anchors": certificates.root.read_text()}, "verify": {"remote_manifest_fetch": False}}
    with c2pa.Context.from_dict(settings) as context, c2pa.Reader(None, io.BytesIO(data), context=context) as reader:
        return json.loads(reader.json())
