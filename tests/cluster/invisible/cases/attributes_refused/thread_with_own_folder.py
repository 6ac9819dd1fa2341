"""One of its threads has a working folder apart from the rest."""

import os
import threading

from case import checked, disturbed, expect, libc

CLONE_FS = 0x200


def run():
    checked(libc.unshare(CLONE_FS))
    os.chdir("/usr")
    disturbed()
    expect(os.getcwd(), "/usr")


threading.Thread(target=run).start()
