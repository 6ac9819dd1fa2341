"""The state of descriptors other than sockets, and of kernel AIO."""

from sojourn_migrator.supplements.descriptors.aio import AioRequests
from sojourn_migrator.supplements.descriptors.allowed import Allowed
from sojourn_migrator.supplements.descriptors.epoll import Epoll
from sojourn_migrator.supplements.descriptors.eventfds import Eventfds
from sojourn_migrator.supplements.descriptors.inotify import Inotify
from sojourn_migrator.supplements.descriptors.sigio import Sigio
from sojourn_migrator.supplements.descriptors.unnamed import UnnamedFiles

FIRST = (AioRequests(),)  # a request that completes writes to memory
# Giving a descriptor its count or its events wakes epoll sets and sends signals, so those two are restored after it.
ALL = (Allowed(), UnnamedFiles(), Sigio(), Epoll(), Eventfds(), Inotify())
