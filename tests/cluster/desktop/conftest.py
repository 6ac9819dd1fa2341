"""Two Debian 13 workstations, which the scenarios of this folder share. `make qemu` runs them."""

import pytest

from tests.cluster.guests import HOSTS, Guests
from tests.cluster.lab import BY_HAND


@pytest.fixture(scope="session")
def guests(tmp_path_factory):
    guests, config = Guests(), tmp_path_factory.mktemp("guests") / "sojourn.toml"
    config.write_text(BY_HAND)
    try:
        guests.up(len(HOSTS), config=config, guests=["debian13"])
        guests.copy_programs("counter.py")
        yield guests
        assert guests.complaints() == []
    finally:
        guests.print_logs()
        guests.close()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "desktop":
            item.add_marker(pytest.mark.timeout(3600))
