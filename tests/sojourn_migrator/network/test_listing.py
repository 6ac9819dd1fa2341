"""A netlink dump is repeated if the list changes meanwhile. The scenario runs in a network namespace of its own."""

import subprocess
import sys

from sojourn_migrator.network.overlay import complete_dump


def add_links(*names):
    lines = "".join(f"link add {name} type bridge\n" for name in names)
    subprocess.run(["ip", "-batch", "-"], input=lines, text=True, check=True)


def scenario():
    """Add a link in the middle of the first dump. Print how many links were listed, and how many dumps that took."""
    tries = []

    def dump(host):
        tries.append(receive := host.asyncore.get)

        async def interrupted(*arguments, **options):
            if len(tries) == 1:
                add_links("late")
            async for message in receive(*arguments, **options):
                yield message

        host.asyncore.get = interrupted
        return host.get_links()

    add_links(*(f"b{number}" for number in range(100)))
    print(len(complete_dump(dump)), len(tries))


def test_an_interrupted_dump_is_repeated():
    result = subprocess.run(["unshare", "--net", sys.executable, __file__], capture_output=True, text=True, check=False)
    assert result.stdout.split() == ["102", "2"], result.stderr


if __name__ == "__main__":
    scenario()
