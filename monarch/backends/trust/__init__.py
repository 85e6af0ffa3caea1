"""Who may join a job: tokens, the handshake that proves one, and TLS.

Threads: a handshake runs on the I/O thread. A TLS layer is written to from any thread.

Lock: the mailbox's is not used. A TLS layer has a lock of its own, as a connection does.
"""

from monarch.backends.trust import handshake, tls, token
from monarch.backends.trust.banner import BANNER, BANNER_BYTES, PRODUCT
from monarch.backends.trust.credentials import Credentials
from monarch.backends.trust.handshake import JOIN, MAILBOX, Handshake, Rejected
from monarch.backends.trust.tls import Contexts, TlsLayer
from monarch.backends.trust.token import TOKEN_VARIABLE, join_key, user_token

__all__ = [
    "BANNER",
    "BANNER_BYTES",
    "JOIN",
    "MAILBOX",
    "PRODUCT",
    "TOKEN_VARIABLE",
    "Contexts",
    "Credentials",
    "Handshake",
    "Rejected",
    "TlsLayer",
    "handshake",
    "join_key",
    "tls",
    "token",
    "user_token",
]
