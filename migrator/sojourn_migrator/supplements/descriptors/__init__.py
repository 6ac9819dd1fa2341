"""Carries the state of descriptors other than sockets, and checks kernel AIO."""

from sojourn_migrator.supplements.descriptors.aio import AioRequests
from sojourn_migrator.supplements.descriptors.allow_list import DescriptorChecks
from sojourn_migrator.supplements.descriptors.epoll import EpollSets
from sojourn_migrator.supplements.descriptors.eventfds import Eventfds
from sojourn_migrator.supplements.descriptors.inotify import Inotify
from sojourn_migrator.supplements.descriptors.sigio import AsyncFlags
from sojourn_migrator.supplements.descriptors.unnamed_files import UnnamedFiles

FIRST = (AioRequests(),)  # An AIO request writes to the task's memory when it completes.
# Restoring an eventfd's count or inotify's events wakes epoll sets and sends SIGIO. A restore runs these in reverse, so
# the epoll sets and O_ASYNC come back only afterwards.
ALL = (DescriptorChecks(), UnnamedFiles(), AsyncFlags(), EpollSets(), Eventfds(), Inotify())
