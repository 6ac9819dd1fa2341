"""Where a submission may start, and what its tasks are told of their home."""

import time

import pytest

from sojourn.balancer.hosts.segments import Segments
from sojourn.balancer.jobs.task_specs import SpecBuilder
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.state.submission import Submission
from sojourn.config.reloader import Reloader
from sojourn.errors import SojournError
from sojourn.membership.members import Identity, Members
from sojourn.messages.commands import Submit
from sojourn.messages.reports import Heartbeat
from sojourn.model.homes import Home
from sojourn.model.hosts import HomeSupport
from sojourn.model.record import User
from sojourn.model.tasks import Launch
from sojourn.rpc.zmq_transport import Transport

HOME = Home("h1", scratch=(b"/scratch",))
HOSTS = {"h1": HomeSupport(), "h2": HomeSupport(), "bare": HomeSupport("There is no /dev/fuse."), "old": None}


@pytest.fixture
def submit(tmp_path):
    (settings := tmp_path / "sojourn.toml").write_text("version = 1\n")
    transport = Transport(Identity.load_or_make(tmp_path / "key"), Members(tmp_path / "members.toml"))
    registry = Registry((reloader := Reloader(settings)).config, [])
    for host, support in HOSTS.items():
        registry.report(host, Heartbeat((), home_support=support), time.monotonic(), 0)
    builder = SpecBuilder(registry, Segments(registry, transport, 1), reloader)

    def submit(folder=b"/home/ada", typed_on="h1", **options):
        request = Submit(Launch((b"make",), (), folder), **options)
        builder.check(request, typed_on, list(HOSTS))
        return Submission(request, tuple(builder.specs_for(request, User(1000, 1000, (), "ada"), typed_on)), typed_on)

    yield submit
    transport.close()


@pytest.mark.parametrize(("folder", "is_bound"), [(b"/tmp/a", True), (b"/scratch/a", True), (b"/scratchy", False)])
def test_a_working_folder_among_the_tasks_own_is_bound_but_ties_it_to_no_host(submit, folder, is_bound):
    submission = submit(folder, typed_on="h2", home=HOME, parent="k3f9.0")
    (spec,) = submission.specs
    assert (spec.home, spec.bound_folder, spec.pinned) == (HOME, folder if is_bound else None, False)
    assert (submission.home, submission.start_hosts()) == ("h1", None)


def test_on_names_the_first_host_only(submit):
    submission = submit(b"/tmp/a", home=HOME, on="h2")
    assert (submission.start_hosts(), submission.start_hosts(is_restart=True)) == ({"h2"}, None)


def test_without_a_home_a_job_starts_only_where_it_was_typed_or_sent(submit):
    assert submit(typed_on="old").start_hosts() == {"old"}
    sent = submit(typed_on="old", on="h2")
    assert (sent.start_hosts(), sent.start_hosts(is_restart=True)) == ({"h2"}, {"h2", "old"})
    assert submit(b"/tmp/a", typed_on="old").specs[0].pinned
    with pytest.raises(SojournError, match="/tmp/a is on old alone"):
        submit(b"/tmp/a", typed_on="old", on="h2")
    with pytest.raises(SojournError, match=r"/tmp/a is k3f9\.0's own"):
        submit(b"/tmp/a", typed_on="old", parent="k3f9.0")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on": "bare"}, "bare cannot mount the files of the job's home, h1. There is no /dev/fuse."),
        ({"on": "old"}, "Upgrade Sojourn on old."),
        ({"hosts": ("bare", "old")}, "cannot mount them either"),
    ],
)
def test_a_job_is_refused_if_none_of_its_hosts_can_mount_its_home(submit, options, words):
    with pytest.raises(SojournError, match=words):
        submit(home=HOME, **options)


def test_a_host_that_cannot_mount_still_takes_its_own_tasks(submit):
    assert submit(typed_on="bare", home=Home("bare"), on="bare").start_hosts() == {"bare"}
