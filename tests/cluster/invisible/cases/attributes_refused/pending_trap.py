"""It has a SIGTRAP pending."""

import signal

from case import disturbed, expect

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTRAP])
signal.raise_signal(signal.SIGTRAP)
disturbed()
expect(signal.sigpending(), {signal.SIGTRAP})
