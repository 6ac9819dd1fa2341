"""`sojourn feed`, and the reader of the balancer's feed that `sojourn top` also uses."""

import sys
import time
from collections.abc import Iterator

import click
import msgspec

from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.entry_point import say
from sojourn.errors import SojournError
from sojourn.feeds.records import SNAPSHOT, TOPICS, FeedMessage
from sojourn.messages import commands

_PAUSE_SECONDS = 1.0


def read_batches() -> Iterator[tuple[bytes, ...] | SojournError]:
    """Yield the feed's messages in batches, for ever. The first batch is a snapshot.

    An error in the first request is raised. A later error is yielded, and the request is tried again.
    """
    client = Client()
    last = client.call(commands.ReadFeed(), TASK_SECONDS)
    yield last.messages
    while True:
        try:
            last = client.call(commands.ReadFeed(last.term, last.position), TASK_SECONDS)
        except SojournError as error:
            yield error
            time.sleep(_PAUSE_SECONDS)
        else:
            yield last.messages


@click.command()
@click.option("--once", is_flag=True, help="Print only the snapshot, and exit.")
@click.argument("topics", nargs=-1, type=click.Choice(TOPICS), metavar=f"[{'|'.join(TOPICS)}]...")
def feed(topics: tuple[str, ...], once: bool) -> None:
    """Print the balancer's feed as JSON lines. A whole snapshot comes first, and then each change in those topics.

    \b
        sojourn feed moves | jq -c '.records[]? | [.task, .freeze_seconds]'
    """
    wanted, in_outage = {SNAPSHOT, *(topics or TOPICS)}, False
    for batch in read_batches():
        if isinstance(batch, SojournError):
            if not in_outage:
                say(f"sojourn: still waiting. {batch}")
        else:
            lines = (data + b"\n" for data in batch if msgspec.json.decode(data, type=FeedMessage).topic in wanted)
            sys.stdout.buffer.writelines(lines)
            sys.stdout.buffer.flush()
        in_outage = isinstance(batch, SojournError)
        if once:
            return
