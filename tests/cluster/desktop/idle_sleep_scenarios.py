"""The rule against GNOME's idle suspend, in a current polkit and in the sandbox that its unit gives it.

test_desktops.py has the real GNOME. Here a shell takes the name of the program that asks.
"""

from importlib import resources

from sojourn_migrator.admin.power_settings import RULE_FILE
from tests.cluster.guests import Counter, until

ASK = """for name in gsd-power gnome-shell; do
/tmp/$name -c 'pkcheck --action-id org.freedesktop.login1.suspend --process $$ >/dev/null 2>&1; echo $?'; done"""
REFUSED, NEEDS_PASSWORD = "1", "2"  # The second is polkit's own answer to a user who is not at the console.


def test_polkit_refuses_only_the_idle_suspend_and_only_while_the_host_has_a_task(guests):
    def answers():
        return guests.script("h1", ASK, user="user1").split()

    rule = (resources.files("sojourn") / "units" / RULE_FILE.name).read_text()
    guests.script("h1", f"cat >{RULE_FILE}; ln -s /bin/sh /tmp/gsd-power; ln -s /bin/sh /tmp/gnome-shell", input=rule)
    try:
        counter = Counter(guests, "idle-sleep")
        until(lambda: answers() == [REFUSED, NEEDS_PASSWORD], "polkit to refuse the idle suspend")
        counter.finish()
        until(lambda: answers() == [NEEDS_PASSWORD] * 2, "polkit to treat both alike")
    finally:
        guests.script("h1", f"rm {RULE_FILE} /tmp/gsd-power /tmp/gnome-shell")
