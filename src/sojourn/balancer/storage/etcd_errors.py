"""Explains the failures of requests to etcd's JSON gateway, which says little about a wrong set-up."""

import json
from contextlib import suppress

from etcd3gw.exceptions import Etcd3Exception

from sojourn.config import schema

_MAX_CHARACTERS = 200
# With these words etcd asks for a first token, for one that has not expired, or for one that postdates a role's change.
_TOKEN_ERRORS = (
    "user name is empty",
    "invalid auth token",
    "revision of auth store is old",
    "revision in header is old",
)
# With these words the gateway reports that etcd has dropped the gateway's own connection to it.
_GATEWAY_ERRORS = ("connection error", "connection closed", "transport is closing", "error reading server preface")


def needs_token(error: Etcd3Exception) -> bool:
    return any(words in _cause(error) for words in _TOKEN_ERRORS)


def describe(url: str, error: Exception, settings: schema.EtcdSection) -> str:
    cause = _cause(error)
    is_answer = isinstance(error, Etcd3Exception) and error.__context__ is None
    if is_answer and url.startswith("https:") and any(words in cause for words in _GATEWAY_ERRORS):
        # The gateway's words change from one try to the next, and each new text would be logged.
        return (
            f"etcd at {url} fails: its JSON gateway cannot connect to it. Unless etcd is stopping, the cause is the "
            "server's own certificate, which the gateway presents. Give it the extended key usage clientAuth as well "
            "as serverAuth, and have it signed by a CA in etcd's --trusted-ca-file."
        )
    return f"etcd at {url} fails: {cause}. {_remedy(cause, settings) if is_answer else ''}".strip()


def _remedy(cause: str, settings: schema.EtcdSection) -> str:
    log_in = "balancer.etcd.user and password_file"
    remedies = {
        "404 page not found": "Its JSON gateway is off, which is the default of etcd 3.4 with --config-file. "
        "Put `enable-grpc-gateway: true` in that file.",
        "CommonName of client": "Its JSON gateway cannot authenticate by a certificate's name. "
        f"Give the balancer a certificate without a Common Name, and set {log_in}.",
        "user name is empty": f"It has roles enabled, so set {log_in}.",
        "invalid user ID or password": f"Check that {settings.password_file} has the password of {settings.user}.",
        "permission denied": f"Give {settings.user} a role with readwrite on the prefix {settings.key_prefix}.",
    }
    return next((remedy for words, remedy in remedies.items() if words in cause), "")


def _cause(error: BaseException) -> str:
    """Return the innermost error's message, because each layer of the HTTP client wraps it in more text."""
    if isinstance(error, Etcd3Exception) and error.__context__ is None:
        text = str(error.detail_text)
        with suppress(ValueError, TypeError, KeyError):  # Only etcd's own errors are JSON.
            text = str(json.loads(text)["message"])
        return text.strip()[:_MAX_CHARACTERS]
    while error.__context__:
        error = error.__context__
    return getattr(error, "strerror", None) or str(error)[:_MAX_CHARACTERS]
