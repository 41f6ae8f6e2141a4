"""A service account of the sandbox's own, and the token endpoint that its key names."""

from __future__ import annotations

import secrets
from functools import cache

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt

from mlfleet.sandbox.compute.errors import Json
from mlfleet.sandbox.server import Request, Response

TOKEN_PATH = "/token"  # noqa: S105


class ServiceAccount:
    def __init__(self) -> None:
        self.email = f"sandbox-{secrets.token_hex(8)}@example.invalid"
        self._tokens: set[str] = set()

    def key_file(self, project: str, url: str) -> Json:
        pem = _key().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return {
            "type": "service_account",
            "project_id": project,
            "client_email": self.email,
            "private_key": pem.decode(),
            "token_uri": url + TOKEN_PATH,
        }

    def issue(self) -> str:
        self._tokens.add(token := secrets.token_urlsafe(24))
        return token

    def expire_tokens(self) -> None:
        self._tokens.clear()

    def admits(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return scheme == "Bearer" and token in self._tokens

    def exchange(self, request: Request) -> Response:
        """Give an access token for an assertion that was signed with this account's key."""
        public = (
            _key()
            .public_key()
            .public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        )
        try:
            issuer = jwt.decode(request.form.get("assertion", ""), certs=public).get("iss")
        except ValueError:
            issuer = None
        if issuer != self.email:
            return Response.json({"error": "invalid_grant", "error_description": "Invalid JWT Signature."}, 400)
        return Response.json({"access_token": self.issue(), "expires_in": 3599, "token_type": "Bearer"})


@cache
def _key() -> rsa.RSAPrivateKey:
    # It guards only a loopback stand-in. Every client checks the key as it loads it, which is slow for a long one.
    return rsa.generate_private_key(65537, 1024)  # noqa: S505
