"""Marks the tests that `make check` leaves out. All other tests must pass for an ordinary user in a fresh clone."""

from pathlib import Path

import pytest

MARKERS = {
    "root": "needs root, or the CRIU that root installs with `sojourn setup`",
    "servers": "needs a server that `make test` downloads with apt",
}
# Each entry is the beginning of a test's id, below this folder. A test can also carry the marker itself.
MARKED = {
    "root": (
        "cluster/",
        "sojourn/packets/test_ledger.py::test_a_file_that_is_not_this_users_ledger_is_refused_and_left_alone"
        "[<lambda>-belongs to another user]",
        "sojourn_migrator/admin/test_criu_bundle.py",
        "sojourn_migrator/admin/test_criu_selftest.py",
        "sojourn_migrator/criu/test_cpuinfo.py",
        "sojourn_migrator/dump/test_older_keeper.py",
        "sojourn_migrator/network/test_listing.py",
        "sojourn_migrator/network/test_fast_path.py",
        "sojourn_migrator/own_folders/",
        "sojourn_migrator/preflight/test_file_checks.py",
        "sojourn_migrator/stream/test_shared_memory_sender.py",
        "sojourn_migrator/stream/test_stream.py",
        "sojourn_migrator/stream/test_tcp_connection.py::test_a_file_arrives_and_cannot_be_read_on_the_way",
        "sojourn_migrator/stream/test_tcp_connection.py::test_one_changed_bit_ends_the_move",
        "sojourn_migrator/stream/test_tcp_connection.py::test_without_the_key_nothing_is_stored",
        "sojourn_monitor/test_sampler.py",
        "sojourn_testbed/test_testbed.py",
        "sojourn_testbed/test_wheel.py",
    ),
    "servers": (
        "released/test_formats.py::test_the_balancers_store_in_etcd",
        "sojourn/balancer/storage/test_etcd_log.py",
    ),
}


def pytest_configure(config):
    for marker, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")
        for entry in MARKED[marker]:
            if not (Path(__file__).parent / entry.partition("::")[0]).exists():
                raise pytest.UsageError(f"tests/conftest.py lists {entry}, which does not exist.")


def pytest_itemcollected(item):
    for marker, entries in MARKED.items():
        if item.nodeid.removeprefix("tests/").startswith(entries):
            item.add_marker(marker)
