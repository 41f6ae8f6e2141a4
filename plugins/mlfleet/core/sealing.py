"""Encrypt the texts that hold a secret, where they must pass through Airflow's database as XComs or a run's conf.

The pair of keys is derived from ``[core] fernet_key``. So a command that has only the public half can seal, and
only Airflow's own components can open.
"""

from __future__ import annotations

import base64
import hashlib
import json
from contextlib import suppress
from typing import Any

from nacl.exceptions import CryptoError
from nacl.public import PrivateKey, PublicKey, SealedBox

from mlfleet.core import secrets
from mlfleet.core.errors import Unavailable

#: The keyword of a param's schema under which a DAG publishes its public key.
KEY_IN_SCHEMA = "x-mlfleet-public-key"
#: The ``purpose`` of the variables in a run's conf.
FOR_A_RUN = "variables"

_MARK = "mlfleet-sealed:"


def public_key(fernet_key: str) -> str:
    return bytes(_private_keys(fernet_key)[0].public_key).hex()


def seal(document: Any, key: str, purpose: str) -> Any:
    """Return plain JSON in which each text that holds a known secret is sealed. It opens only for the same purpose."""

    def sealed(text: str) -> str:
        return text if is_sealed(text) or secrets.hide(text) == text else seal_text(text, key, purpose)

    return secrets.with_texts(document, sealed) if secrets.known() else document


def seal_text(text: str, key: str, purpose: str) -> str:
    held = [value for value in secrets.known() if any(spelling in text for spelling in secrets.spellings(value))]
    box = SealedBox(PublicKey(bytes.fromhex(key)))
    return _MARK + base64.b64encode(box.encrypt(json.dumps([purpose, text, held]).encode())).decode()


def is_sealed(text: str) -> bool:
    return text.startswith(_MARK)


def unseal(document: Any, fernet_key: str, purpose: str) -> Any:
    """Return plain JSON as it was before it was sealed, and learn the secrets in it."""

    def opened(text: str) -> str:
        if not is_sealed(text):
            return text
        for key in _private_keys(fernet_key):
            with suppress(CryptoError, ValueError):
                sealed_for, plain, held = json.loads(SealedBox(key).decrypt(base64.b64decode(text[len(_MARK) :])))
                if sealed_for == purpose:
                    secrets.learn(held)
                    return str(plain)
        raise Unavailable(
            "An encrypted value cannot be opened, or was copied from elsewhere; give every component the same "
            "[core] fernet_key, or start a new run"
        )

    return secrets.with_texts(document, opened)


def _private_keys(fernet_key: str) -> list[PrivateKey]:
    """While a key is being rotated the setting lists several, the newest first."""
    seeds = (hashlib.sha256(_MARK.encode() + each.strip().encode()).digest() for each in fernet_key.split(","))
    return [PrivateKey.from_seed(seed) for seed in seeds]
