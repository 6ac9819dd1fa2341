"""Runs `sojourn top` on a made-up feed with one busy host. The argument replaces the path of the migrator's socket."""

import sys

from sojourn.cli import feed, top
from sojourn.feeds.event_log import EventLog
from sojourn.messages import commands
from tests.sojourn.feeds.pools import host

commands.LOCAL_SOCKET = sys.argv[1]
event_log = EventLog(1, ())
event_log.publish([host("h1", 3.0, 1.0)], [], 0.0)
feed.read_batches = lambda: iter([(event_log.snapshot().data,)])
top.top([])
