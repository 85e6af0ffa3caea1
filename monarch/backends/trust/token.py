"""The user's token: the secret that workers, and whoever attaches to them, have in common."""

import contextlib
import hashlib
import hmac
import io
import json
import os
import secrets
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Final

from monarch.runtime.util import open_files

TOKEN_VARIABLE: Final = "MONARCH_TOKEN"
_FORMAT: Final = "v1-"  # begins the tokens that we make; a user's own may be any line of text


def user_token() -> bytes:
    return token_from_text(user_token_text(), TOKEN_VARIABLE)


def join_key(job: str, users_token: bytes | None = None) -> bytes:
    """What lets a process join that one job. It makes no token file, and so may raise OSError."""
    token = users_token or token_from_text(user_token_text(create=False), TOKEN_VARIABLE)
    return hmac.digest(token, b"join " + job.encode(), "sha256")


def user_token_text(create: bool = True) -> str:
    """`MONARCH_TOKEN`, or else the line in `~/.monarch/token`, which is made on first use."""
    if TOKEN_VARIABLE in os.environ:
        value = io.BytesIO(os.fsencode(os.environ[TOKEN_VARIABLE]))
        return _decoded(io.BufferedReader(value), io.TextIOWrapper.read, TOKEN_VARIABLE)
    path = Path(os.path.expanduser("~/.monarch/token"))
    try:
        if not path.is_absolute():
            raise FileNotFoundError("this user has no home folder")
        if create and not path.exists():
            _create(path)
        return _read(path)
    except OSError as error:
        if why := open_files.shortage(error):
            raise OSError(error.errno, why) from None
        raise type(error)(
            f"cannot use the token file {path}: {error.strerror or error}."
            f" Repair it, or set {TOKEN_VARIABLE} to a secret of your own"
        ) from None


def token_from_text(text: str, source: str) -> bytes:
    return hashlib.sha256(os.fsencode(_checked(text, source))).digest()


def first_line(stream: io.BufferedReader, source: str) -> str:
    """A token's text. It does not wait for the stream to end."""
    return _decoded(stream, io.TextIOWrapper.readline, source)


def _decoded(
    stream: io.BufferedReader, read: Callable[[io.TextIOWrapper], str], source: str
) -> str:
    """Windows saves text with a byte order mark, and often as UTF-16."""
    reader = io.TextIOWrapper(stream, json.detect_encoding(stream.peek()), "surrogateescape", "\n")
    try:
        # By way of bytes, so that the token does not depend on the locale.
        return _checked(os.fsdecode(read(reader).encode(errors="surrogateescape")), source)
    except UnicodeError:
        raise ValueError(f"{source} is not valid {reader.encoding}. Save it as UTF-8") from None
    finally:
        reader.detach()


def _checked(text: str, source: str) -> str:
    text = text.strip()
    if not text:
        raise ValueError(f"{source} is empty, but must hold a secret token")
    if "\n" in text or "\0" in text:
        raise ValueError(f"{source} must hold a token of one line")
    return text


def _create(path: Path) -> None:
    """Whoever links first wins, and nobody sees half a file, on NFS too."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".token-") as draft:
        draft.write(f"{_FORMAT}{secrets.token_hex(32)}\n")
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _read(path: Path) -> str:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        if mode := stat.S_IMODE(status.st_mode) & 0o077:
            verb = "read" if mode & 0o044 else "change"
            raise PermissionError(f"other users can {verb} it (chmod 600 {path})")
        return _decoded(file, io.TextIOWrapper.read, str(path))
