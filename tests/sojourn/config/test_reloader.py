"""A configuration file that is edited while a daemon runs."""

import pytest

from sojourn.config import paths, schema
from sojourn.config.reloader import Reloader

FIRST = '[jobs]\nvacate_time = "10s"\n\n[hosts."lab-*"]\ngpus = 2\n'
SECOND = FIRST.replace("10s", "200s")


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "sojourn.toml").write_text(FIRST)
    return path


@pytest.fixture(params=["named", "default"])
def reloader(request, path, monkeypatch):
    monkeypatch.setattr(paths, "CONFIG_FILE", path)
    return Reloader(path if request.param == "named" else None)


def changes(reloader, rounds=4):
    """Refresh several times, and return how often the configuration was reloaded."""
    return sum(reloader.refresh() for _ in range(rounds))


def test_an_edit_is_reloaded_once(path, reloader: Reloader):
    assert changes(reloader) == 0
    path.write_text(SECOND)
    assert (changes(reloader), reloader.config.jobs.vacate_time, reloader.warning) == (1, 200, None)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ("[jobs", "is not valid TOML"),
        (SECOND + 'closed = "Mon 9-5"', "can be read in two ways"),
        (SECOND + 'access_within = "1m"', "cannot be kept"),
    ],
)
def test_a_wrong_file_is_reported_once_and_ignored_until_it_is_fixed(path, reloader: Reloader, caplog, wrong, words):
    before = reloader.config
    path.write_text(wrong)
    assert (changes(reloader), reloader.config) == (0, before)
    assert caplog.messages == [reloader.warning]
    assert all(part in reloader.warning for part in (str(path), words, "The earlier configuration stays"))
    path.write_text(SECOND)
    assert (changes(reloader), reloader.config.jobs.vacate_time, reloader.warning) == (1, 200, None)


def test_a_file_of_the_same_size_renamed_into_place_is_noticed(path, reloader: Reloader):
    (new := path.with_suffix(".new")).write_text(FIRST.replace("10s", "20s"))
    new.replace(path)
    assert (changes(reloader), reloader.config.jobs.vacate_time) == (1, 20)


def test_the_moment_in_which_an_editor_has_moved_the_file_aside_goes_unnoticed(path, reloader: Reloader):
    path.rename(path.with_suffix(".toml~"))
    assert (changes(reloader, 1), reloader.warning) == (0, None)
    path.write_text(SECOND)
    assert (changes(reloader), reloader.config.jobs.vacate_time) == (1, 200)


def test_a_file_is_not_read_while_it_grows(path, reloader: Reloader):
    for length in (0, 10, SECOND.index("[hosts"), len(SECOND)):
        path.write_text(SECOND[:length])
        assert (changes(reloader, 1), reloader.warning) == (0, None)
    assert (changes(reloader), reloader.config.host_settings("lab-1").gpus) == (1, 2)


@pytest.mark.parametrize(("mishap", "words"), [("removed", "No such file"), ("emptied", "is empty")])
def test_losing_the_file_takes_no_rule_away(path, reloader: Reloader, mishap, words):
    path.unlink() if mishap == "removed" else path.write_text("")
    assert (changes(reloader), reloader.config.host_settings("lab-1").gpus) == (0, 2)
    assert words in reloader.warning
    path.write_text("# All as by default.\n")
    assert (changes(reloader), reloader.config, reloader.warning) == (1, schema.Config(), None)


def test_a_default_file_may_appear_later(path, monkeypatch):
    monkeypatch.setattr(paths, "CONFIG_FILE", later := path.with_name("later.toml"))
    reloader = Reloader(None)
    assert (changes(reloader), reloader.warning) == (0, None)
    path.rename(later)
    assert (changes(reloader), reloader.config.jobs.vacate_time) == (1, 10)


def test_a_link_that_is_pointed_elsewhere_is_followed(path):
    (link := path.with_name("link.toml")).symlink_to(path)
    (other := path.with_name("other.toml")).write_text(SECOND)
    reloader = Reloader(link)
    link.unlink()
    link.symlink_to(other)
    assert (changes(reloader), reloader.config.jobs.vacate_time) == (1, 200)


def test_only_settings_that_pods_were_built_with_wait_for_a_restart(path, reloader: Reloader):
    before = reloader.config
    path.write_text(SECOND + '[local]\ncgroup = "other"\n[network]\nport = 4790\ntogether = [["ada", "bob"]]\n')
    assert changes(reloader) == 1
    now = reloader.config
    assert (now.local, now.network.port) == (before.local, before.network.port)
    assert (now.jobs.vacate_time, now.network.together) == (200, (("ada", "bob"),))
    assert "waits for a restart" in reloader.warning


@pytest.mark.parametrize("for_balancer", [True, False])
def test_only_the_balancer_waits_for_a_restart_for_its_own_tables(path, for_balancer):
    reloader = Reloader(path, for_balancer=for_balancer)
    path.write_text(f"{FIRST}[feeds]\nhttp = 7430\n")
    assert (changes(reloader), reloader.warning is not None) == (1, for_balancer)
