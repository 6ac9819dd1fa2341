"""Parsing join tokens, as people copy and paste them."""

import textwrap

import pytest
import zmq

from sojourn.errors import ErrorKind, SojournError
from sojourn.membership import tokens

BALANCER, SECRET = "Yne@$w-vo<fVvi]a<NY6T1ed:M$fCG*[IaLV{hID", "D:)Q[IlAW!ahhC2ac:9*A}h:p?([4%wOTJ%JR%cs"
TOKEN = tokens.Token("lab-01.example.org", BALANCER, SECRET, 1_800_000_000)


@pytest.mark.parametrize(
    "pasted",
    [
        TOKEN.text,
        f"  {TOKEN.text}\r\n",
        f"\ufeff'{TOKEN.text}'",
        TOKEN.text.upper(),
        f"/opt/sojourn/bin/sojourn join {TOKEN.text}",
        " \\\n    ".join(textwrap.wrap(TOKEN.text, 60)),
    ],
)
def test_a_token_is_read_however_it_was_pasted(pasted):
    assert tokens.parse(pasted) == TOKEN
    assert TOKEN.text.isalnum()


def test_the_secret_of_a_token_is_a_curve_key():
    assert TOKEN.identity.public == zmq.curve_public(SECRET.encode()).decode()


def test_every_cut_and_every_wrong_letter_is_noticed_and_not_repeated():
    text, start = TOKEN.text, len("sojourn1x")
    cuts = [text[:end] for end in range(start, len(text))]
    typos = [text[:at] + "ab"[text[at] == "a"] + text[at + 1 :] for at in range(start, len(text) - 1)]
    for damaged in (*cuts, *typos, f"{text}é"):
        with pytest.raises(SojournError, match=r"^The token is cut short or mistyped\. Copy all of it\.$") as caught:
            tokens.parse(damaged)
        assert caught.value.kind is ErrorKind.USAGE


@pytest.mark.parametrize(
    ("text", "words"), [("", "not a token"), ("lab-01", "not a token"), ("sojourn2xaa", "format 2")]
)
def test_other_text_and_other_token_formats_are_refused(text, words):
    with pytest.raises(SojournError, match=words):
        tokens.parse(text)


@pytest.mark.parametrize("address", ["", "lab-01:7422", "-x", "a b", "a" * 254])
def test_an_address_must_be_a_host_without_a_port(address):
    with pytest.raises(SojournError, match="no port"):
        tokens.check_address(address)
