"""Bare QEMU guests, on which a test follows docs/running.md.

Guests reach no network. So pip finds its packages in the shared folder, and the first host takes CRIU from a bundle.
"""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import sojourn
from sojourn.config.paths import BUNDLE_FILE
from sojourn_testbed.qemu import image, systems
from tests.cluster.guests import HOSTS, Guests
from tests.manual import ROOT, scripts_under

_PIP = (sys.executable, "-m", "pip", "-q")


class BareGuests(Guests):
    def boot_and_install(self, names):
        self.up(len(HOSTS), guests=names, bare=True)
        self.copy_programs("counter.py")
        shutil.copyfile(BUNDLE_FILE, self.shared / "bundle.zip")
        wheel = self.build_wheel(sojourn.__version__)
        for name in names:
            options = *image.wheel_options(systems.named(name)), "--platform=linux_x86_64", "--dest", wheel.parent
            subprocess.run([*_PIP, "download", *options, "--constraint", ROOT / "requirements.lock", wheel], check=True)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda host: self.follow(host, "Install", SOURCE=wheel), HOSTS))

    def build_wheel(self, version):
        """Build this Sojourn under a version number. A build writes into its source, so it gets a copy."""
        source = shutil.copytree(ROOT, self.shared / version, ignore=shutil.ignore_patterns(".*", "tests"))
        file, folder = source / "src/sojourn/__init__.py", self.shared / "wheels"
        file.write_text(file.read_text().replace(f'"{sojourn.__version__}"', f'"{version}"'))
        subprocess.run([*_PIP, "wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder, source], check=True)
        return next(folder.glob(f"sojourn-{version}-*.whl"))

    def follow(self, host, heading, **variables):
        """Run the manual's first commands under a heading, or a script. Do what doctor says about firewalld, if any."""
        variables |= {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": self.shared / "wheels"}
        settings = [f"{name}={value}" for name, value in variables.items()]
        script = heading if "\n" in heading else scripts_under("running.md", heading)[0]
        done = self.sh(host, "env", *settings, "sh", "-ec", script, expect=None)
        print(f"--- {host}\n{script}{done.stdout}{done.stderr}")
        if remedy := re.search(r"Run: (firewall-cmd .*)", done.stdout):
            self.script(host, remedy[1])
            done = self.sh(host, "env", *settings, "sh", "-ec", script, expect=None)
            print(f"--- {host}, after doctor's remedy\n{done.stdout}{done.stderr}")
        assert done.returncode == 0, self.script(host, "journalctl -u 'sojourn-*' | tail -50")
        return done.stdout
