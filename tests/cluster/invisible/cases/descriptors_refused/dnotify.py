"""A dnotify watch on the task's own /tmp. Listing that folder would end this with SIGIO."""

import fcntl
import os
import signal

from case import disturbed, expect

fcntl.fcntl(os.open("/tmp", os.O_RDONLY), fcntl.F_NOTIFY, fcntl.DN_ACCESS | fcntl.DN_ATTRIB)
disturbed()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
os.listdir("/tmp")
expect(signal.sigpending(), {signal.SIGIO})
