"""Tests how `sojourn map` reads its input, and the command line that it builds for each item."""

import io
import os
import random

import pytest

from sojourn.errors import SojournError
from sojourn.packets.items import MAX_ITEM_BYTES, CommandTemplate, InputItem, read

WORDS = ["a b", "  led and trailed ", "it's", '"so"', "$(id) `id`; *", "-n", "{}", "\\n", "größe", "東京", "שלום", "😀"]
WORDS += ["tab\tbed", "form\ffeed", "next\x85line", "line\u2028separator"]


class ChunkedReader(io.RawIOBase):
    """Returns its data in pieces of random size, as a pipe does. The first piece has at least two bytes."""

    def __init__(self, data, rng):
        self._data, self._rng = io.BytesIO(data), rng

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._data.readinto(memoryview(buffer)[: self._rng.choice((1, 2, 7, 9000)) + (not self._data.tell())])


def items(data, nul=False, seed=0):
    return list(read(io.BufferedReader(ChunkedReader(data, random.Random(seed))), nul=nul))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_lines_are_the_same_however_they_were_saved(bom, encoding, ending):
    for seed in range(50):
        rng = random.Random(seed)
        lines = rng.choices([*WORDS, "", " \t"], k=rng.randrange(12))
        data = (bom + ending.join(lines) + rng.choice(("", ending))).encode(encoding)
        expected = [InputItem(number, line.encode()) for number, line in enumerate(lines, 1) if line.strip(" \t")]
        assert items(data, seed=seed) == expected, seed


def test_a_name_that_is_not_utf8_passes_through_and_joined_files_lose_each_bom():
    assert items(b"\xef\xbb\xbfa\n\xef\xbb\xbfcaf\xe9\n\xff\n") == [
        InputItem(1, b"a"),
        InputItem(2, b"caf\xe9"),
        InputItem(3, b"\xff"),
    ]
    assert items(b"\xff\n") == [InputItem(1, b"\xff")]


@pytest.mark.timeout(10)
def test_a_short_first_line_is_read_while_the_pipe_is_still_open():
    reader, writer = os.pipe()
    with open(reader, "rb") as file, open(writer, "wb", buffering=0) as pipe:
        pipe.write(b"1\n")
        assert next(read(file, nul=False)) == InputItem(1, b"1")


def test_damaged_utf16_spoils_only_its_own_line():
    data = "\ufeffa\ud800\nb\n".encode("utf-16-le", "surrogatepass")
    assert items(data) == [InputItem(1, "a\ufffd".encode()), InputItem(2, b"b")]


def test_nul_separated_items_are_taken_byte_for_byte():
    for seed in range(100):
        rng = random.Random(seed)
        texts = [rng.randbytes(rng.randrange(1, 40)).replace(b"\0", b"\n") for _ in range(9)] + [b" ", b"a\r\n"]
        found = items(b"\0".join(texts) + rng.choice((b"", b"\0", b"\0\0")), nul=True, seed=seed)
        assert [item.text for item in found] == texts


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\0"])
@pytest.mark.parametrize("extra", [1, 2, 3, MAX_ITEM_BYTES + 2, 5 * MAX_ITEM_BYTES])
def test_an_item_that_is_too_long_fails_alone(end, extra):
    longest = b"x" * MAX_ITEM_BYTES
    first, long, last = items(end.join([longest, longest + b"y" * extra, b"z"]), nul=end == b"\0")
    assert (first, last) == (InputItem(1, longest), InputItem(3, b"z"))
    assert "longer than the 128 KiB" in long.problem


def test_a_nul_in_a_line_suggests_the_option_for_nuls():
    assert "use -0" in items(b"a\0b\0")[0].problem


@pytest.mark.parametrize(
    ("command", "placeholder", "words"),
    [
        ("echo", None, ["echo", "in/a {}.tar.gz"]),
        ("cp {} x{}y", None, ["cp", "in/a {}.tar.gz", "xin/a {}.tar.gzy"]),
        ("e {.} {/} {//} {/.} {#}", None, ["e", "in/a {}.tar", "a {}.tar.gz", "in", "a {}.tar", "7"]),
        ("find % -exec e {} +", "%", ["find", "in/a {}.tar.gz", "-exec", "e", "{}", "+"]),
        ("sh -c $1 sh", None, ["sh", "-c", "$1", "sh", "in/a {}.tar.gz"]),
        ("sh script {}", None, ["sh", "script", "in/a {}.tar.gz"]),
    ],
)
def test_the_line_replaces_the_placeholders(command, placeholder, words):
    assert (
        CommandTemplate(command.split(), placeholder).fill(InputItem(7, b"in/a {}.tar.gz")).decode().split("\0")
        == words
    )


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "echo {}"],
        ["sh", "-c"],
        ["/bin/bash", "-o", "pipefail", "-ec", "cat {.} | wc"],
        ["env", "A=1", "zsh", "-c", "--", "echo {/}"],
        ["gzip -9 {}"],
    ],
)
def test_a_placeholder_in_a_shell_script_is_refused(command):
    with pytest.raises(SojournError, match=r"""sh -c '… "\$1" …' sh \{\}"""):
        CommandTemplate(command, None)
