"""The tokens with which clients authenticate to Rollscope's servers."""

import base64
import contextlib
import hmac
import os

from rollscope import InputError
from rollscope_core.trust import compute_signature
from trainer.web.addresses import is_loopback
from trainer.web.client import parse_url

RETRIEVAL_VARIABLE = "ROLLSCOPE_RETRIEVAL_TOKEN"
VLLM_VARIABLE = "ROLLSCOPE_VLLM_TOKEN"


def get_server_token(variable: str, address: str, risk: str) -> str | None:
    """Return the token in `variable`, which is required unless `address` is loopback.

    `risk` describes what an unauthenticated client could do.
    """
    token = os.environ.get(variable) or None
    if not token and not is_loopback(address):
        raise InputError(
            f"Anyone who reaches {address} could {risk}. Set {variable} to the same secret here "
            "and for the trainer; `openssl rand -hex 16` makes one."
        )
    return token


def build_bearer_header(token: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {token}"} if token else {}


def is_authorized(header: str, token: str | None) -> bool:
    """Return whether `header` has `token`, as a bearer token or a basic-auth password."""
    if not token:
        return True
    scheme, _, text = header.partition(" ")
    provided = text.encode()
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            provided = base64.b64decode(provided).partition(b":")[2]
    return hmac.compare_digest(provided, token.encode())


def derive_local_token(port: int) -> str | None:
    """Return the default loopback token for `port`, which only this user can compute."""
    return compute_signature(f"server on port {port}")


def build_auth_headers(variable: str, url: str) -> dict[str, str]:
    """Return client headers for `url`, from the environment `variable` or `derive_local_token`."""
    token, address = os.environ.get(variable), parse_url(url)
    if not token and is_loopback(address.host) and not address.password:
        token = derive_local_token(address.port or 80)
    return build_bearer_header(token)
