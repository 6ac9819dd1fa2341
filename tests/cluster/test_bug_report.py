"""`sojourn doctor --report`, on a host whose tasks, settings and logs are full of things that must not get out."""

import re

from tests.cluster.lab import BY_HAND, Counter, until

CONFIG = "/etc/sojourn/sojourn.toml"
SETTINGS = f"""{BY_HAND}
# planted-comment
[files]
local = ["/planted-folder"]
[hosts."*"]
owners = ["planted-owner"]
idle_time = "7m"
"""
JOURNALD = "mkdir -p /run/systemd/journal; echo %s >/etc/machine-id; exec /lib/systemd/systemd-journald" % ("1" * 32)
HOLDER = """import time
files = open("/dev/fuse"), open("/etc/planted-path", "a")
print("ready", flush=True)
time.sleep(600)"""


def report(lab, name, user=None):
    """Return the report's sections by title."""
    said = lab.sh("h1", "env", "API_KEY=planted-own", "sojourn", "doctor", "--report", name, user=user, expect=None)
    assert said.stderr == f"The report is in {name}.\n"
    assert (lab.shared / name).stat().st_mode & 0o777 == 0o600
    text = (lab.shared / name).read_text()
    assert "planted" not in text
    assert len(text.encode()) < 1 << 20
    return dict(re.findall(r"^== (.+) ==\n((?:.+\n)*)", text, re.MULTILINE))


def test_a_report_tells_what_happened_and_has_no_secret_environment_or_command_line(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2, config=SETTINGS)
    lab.unpack_debs("h1")
    lab.begin("h1", "sh", "-c", JOURNALD)
    counter = Counter(lab, options=("--name", "planted-name"))
    lab.move(counter.job, "h2")
    run = "env", "PASSWORD=planted-variable", "sojourn", "run", "--detach", "--on", "h1", "--"
    holder = lab.sh("h1", *run, "python3", "-c", HOLDER, "--password=planted-argument").stdout.strip()
    lab.await_output(holder, "ready")
    assert "planted-path" in lab.sh("h1", "migrate", holder, "h2", expect=3).stderr
    lab.sh("h1", *run, "planted-program", "planted-argument", expect=127)
    secrets = [lab.ask("h1", "sojourn", "token")["token"]]
    secrets += lab.sh("h1", "sh", "-c", "cat /var/lib/sojourn/*/key").stdout.split()
    until(lambda: lab.sh("h1", "test", "-S", "/run/systemd/journal/stdout", expect=None).returncode == 0, "journald")
    lab.sh("h1", "systemd-cat", "-t", "sojourn-monitor", input=f"{'Stopping; tasks go on. ' * 150}\n" * 300)
    for role in ("balancer", "migrator"):  # as systemd passes on what a unit writes
        assert "planted" in lab.log_of("h1", role)
        lab.sh("h1", "systemd-cat", "-t", f"sojourn-{role}", input="\n".join([lab.log_of("h1", role), *secrets, ""]))
    until(lambda: secrets[0] in lab.sh("h1", "journalctl", "-t", "sojourn-migrator").stdout, "the journal")

    sections = report(lab, "report")
    assert not [secret for secret in secrets if secret in str(sections)]
    assert "counter.py" not in str(sections)
    assert all(name in sections["versions"] for name in ("Sojourn 0.", "Linux ", "Debian", "CRIU 4", "msgspec "))
    assert "ok      daemons        The balancer hears from every host (2)." in sections["findings"]
    assert '"idle_time":420.0' in sections["configuration"]
    assert '"host":"h2","state":"up"' in sections["hosts"]
    assert f'"task":"{counter.job}.0","host":"h2","state":"running"' in sections["tasks"]
    assert '"outcome":"refused"' in sections["moves"]
    assert f"INFO Started {counter.job}.0 for" in sections["log of the migrator"]
    assert "INFO Balancing in term" in sections["log of the balancer"]
    assert sections["log of the monitor"].startswith("Earlier lines are left out.\n")
    assert "by a user" in report(lab, "of-user", user="user1")["versions"]

    before = (lab.shared / "report").read_bytes()
    (lab.shared / "link").symlink_to("elsewhere")
    for name, cause in (("report", "File exists"), ("link", "File exists"), ("no/folder", "No such file")):
        assert f"written to {name}: {cause}" in lab.sh("h1", "sojourn", "doctor", "--report", name, expect=1).stderr
    assert (lab.shared / "report").read_bytes() == before

    for role in ("balancer", "migrator", "monitor"):
        lab.daemon("h1", role, "kill")
    lab.sh("h1", "tee", "-a", CONFIG, input='[balancer.etcd]\nendpoints = "https://root:planted-password@h1:2379"\n')
    sections = report(lab, "all-down")
    assert f"failed  configuration  {CONFIG}" in sections["findings"]
    assert sections["tasks"].startswith("Not available.")
    assert "INFO Balancing in term" in sections["log of the balancer"]
