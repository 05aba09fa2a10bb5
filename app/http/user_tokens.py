"""Verifies the JWTs by which a page that has the public key names its user."""

import time
import warnings
from typing import Any

from joserfc import jwt
from joserfc.errors import JoseError, SecurityWarning
from joserfc.jwk import OctKey
from starlette.exceptions import HTTPException

MAX_LIFETIME_SECONDS = 24 * 3600
CLOCK_LEEWAY_SECONDS = 30
_REQUIRED_CLAIMS: dict[str, Any] = {"sub": {"essential": True}, "exp": {"essential": True}}


class UserTokenVerifier:
    """Accepts HS256 tokens that are signed with the API key."""

    def __init__(self, api_key: str | None) -> None:
        with warnings.catch_warnings(action="ignore", category=SecurityWarning):  # the manual asks for a long key
            self._key = OctKey.import_key(api_key) if api_key else None

    def read_user_id(self, token: Any) -> str:
        """Return the subject of `token`, or raise HTTP 401."""
        if self._key is None:
            raise HTTPException(401, "user_token needs a server that has an --api-key")
        try:
            claims = jwt.decode(str(token), self._key, ["HS256"]).claims
            jwt.JWTClaimsRegistry(leeway=CLOCK_LEEWAY_SECONDS, **_REQUIRED_CLAIMS).validate(claims)
            if claims["exp"] > time.time() + MAX_LIFETIME_SECONDS + CLOCK_LEEWAY_SECONDS:
                raise ValueError("exp is more than 24 hours ahead")
        except (JoseError, ValueError, TypeError) as error:
            raise HTTPException(401, f"user_token is not valid: {error}") from error
        return claims["sub"]
