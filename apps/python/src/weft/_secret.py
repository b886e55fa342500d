"""A context that other hosts can reach with no set-up, and strangers cannot, for those who can pass a secret on."""

import secrets
from collections.abc import Mapping
from typing import Any

from ._native import Context

_CREDENTIALS = "WEFT_SECRET", "WEFT_SECRET_FILE", "WEFT_CERTIFICATE_FILE"


def context_with_secret(settings: Mapping[str, Any], network: str | None = None) -> tuple[Context, str | None]:
    """Gives the secret that it drew, or None if the user's settings say how peers prove themselves.

    `network` goes with a drawn secret, unless the user has set that too.
    """
    as_set = Context(**settings)
    given = {name for name, setting in as_set.settings().items() if setting.source != "default"}
    if given.intersection(_CREDENTIALS):
        return as_set, None
    secret = f"random:{secrets.token_hex(32)}"
    drawn = {"secret": secret} | ({"network": network} if network and "WEFT_NETWORK" not in given else {})
    return Context(**{**settings, **drawn}), secret
