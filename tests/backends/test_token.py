"""A token is the same however its file was saved."""

import codecs
import hashlib
import os

import pytest

from monarch.backends.trust import token

TEXT = "sécret 上 token"  # in UTF-16, one byte of 上 is that of a newline
TOKEN = hashlib.sha256(TEXT.encode()).digest()
SAVED = {
    "clean": f"{TEXT}\n".encode(),
    "crlf": f"{TEXT}\r\n".encode(),
    "utf-8 bom": f"{TEXT}\r\n".encode("utf-8-sig"),
    "utf-16 le": codecs.BOM_UTF16_LE + f"{TEXT}\r\n".encode("utf-16-le"),
    "utf-16 be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
}


@pytest.fixture
def from_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("MONARCH_TOKEN", raising=False)
    token.user_token()

    def read(data):
        (tmp_path / ".monarch/token").write_bytes(data)
        return token.user_token()

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_file_from_windows_gives_the_same_token(from_file, form):
    assert from_file(SAVED[form]) == TOKEN


@pytest.mark.parametrize("form", ["clean", "crlf", "utf-8 bom", "utf-16 le"])
def test_so_does_the_first_line_of_a_pipe_that_stays_open(form):
    readable, writable = os.pipe()
    with open(readable, "rb") as pipe, open(writable, "wb", buffering=0) as writer:
        writer.write(SAVED[form] + b"more")
        assert token.token_from_text(token.first_line(pipe, "stdin"), "stdin") == TOKEN
        assert not pipe.closed


@pytest.mark.parametrize("text", [f"{TEXT}\r", f"\ufeff{TEXT}\r"])
def test_so_does_a_variable_that_was_filled_from_such_a_file(monkeypatch, text):
    monkeypatch.setenv("MONARCH_TOKEN", text)
    assert token.user_token() == TOKEN


@pytest.mark.parametrize("secret", [b"x", b"xy", b"caf\xe9", b"a\rb", b"\xff\x01", b"\xed\xa0\x80"])
def test_any_other_line_is_hashed_as_its_bytes(from_file, secret):
    assert from_file(secret) == from_file(b"\n %s\n\n" % secret) == hashlib.sha256(secret).digest()


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (codecs.BOM_UTF8, "is empty"),
        ("\r\n".encode("utf-16"), "is empty"),
        ("a\r\nb\r\n".encode("utf-16"), "must hold a token of one line"),
        ("secret".encode("utf-16")[:-1], "is not valid utf-16.*Save it as UTF-8"),
    ],
)
def test_a_file_that_holds_no_token_is_named(from_file, data, complaint):
    with pytest.raises(ValueError, match=f"/.monarch/token {complaint}"):
        from_file(data)
