"""Tests the `sojourn simulate` command."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from sojourn.simulator.comparison import POLICIES
from sojourn.simulator.owners import comparison as owned

SOJOURN = Path(sys.executable).with_name("sojourn")


@pytest.fixture
def simulate(tmp_path):
    def simulate(*options, name="jobs.csv", expect=0):
        (tmp_path / name).write_text("submit,cpu_seconds,host\n0,10,a\n0,10,a\n50,0.5,b\n60,,b\n")
        done = subprocess.run(
            [SOJOURN, "simulate", name, *options], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert done.returncode == expect, done.stderr
        return done

    return simulate


def test_the_table_has_a_row_for_each_policy(simulate):
    done = simulate("--free")
    summary, _, _, *rows = done.stdout.splitlines()
    assert summary.startswith("3 jobs in 50.0 s on 2 hosts, of which 1 under 1 s ran at home.")
    assert {row.split()[0]: row.split()[1] for row in rows} == {**dict.fromkeys(POLICIES, "1.000"), "none": "1.667"}
    assert "1 of the jobs in jobs.csv" in done.stderr


def test_options_set_the_hosts_and_the_costs(simulate):
    hosts, costs = ("--hosts", "1,speed=2", "--hosts", "1,cores=2,memory=1G"), ("--free", "--cost", "start=500ms")
    report = json.loads(simulate(*hosts, *costs, "--first", "2", "--policy", "round-robin", "--json").stdout)
    assert (report["jobs"], report["hosts"], report["costs"]["start_seconds"]) == (2, 2, 0.5)
    assert [(row["policy"], row["mean_response_seconds"]) for row in report["policies"]] == [("round-robin", 15.75)]


def test_a_batch_queue_is_compared_with_easy(simulate):
    report = json.loads(simulate("--batch", "--free", "--hosts", "1", "--load-factor", "10", "--json").stdout)
    assert [row["policy"] for row in report["policies"]] == ["easy", "sojourn"]
    assert report["policies"][0]["mean_slowdown"] == pytest.approx((1 + 2 + 1.55) / 3, abs=1e-4)
    assert "MEAN BOUNDED SLOWDOWN" in simulate("--batch", "--plot", "out.svg").stdout


def test_a_trace_is_replayed_among_owners(simulate):
    report = json.loads(simulate("--owners", "--free", "--json").stdout)
    assert (report["trace"], report["jobs"], report["hosts"], report["task_bytes"]) == ("jobs.csv", 3, 20, 1 << 30)
    rows = {row["policy"]: row for row in report["policies"]}
    assert list(rows) == list(owned.POLICIES)
    assert rows["clairvoyant"]["mean_response_seconds"] == pytest.approx(20.5 / 3, abs=0.001)


def without_trace(*options):
    return subprocess.run([SOJOURN, "simulate", *options], capture_output=True, text=True, check=False)


def test_without_a_trace_the_jobs_are_drawn_from_the_seed():
    options = ("--owners", "--hosts", "8,cores=4", "--policy", "kill,clairvoyant", "--seed")
    first, again, other = (without_trace(*options, seed).stdout for seed in "112")
    assert first == again != other
    assert re.search(r"^over a day +kill +> [\d,.]+ h .* (\d+) of \1$", first, re.MULTILINE)
    assert re.search(r"^up to 1 hour +clairvoyant +1\.\d\d h .* none +0\.0 +0 of", first, re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ((), "Give a TRACE"),
        (("--owners", "--first", "5"), "--first needs a TRACE"),
        (("--owners", "--hosts", "201"), "at most 200 hosts"),
        (("--owners", "--load-factor", "100"), "at most 100,000 tasks"),
        (("--owners", "--hosts", "2", "--load-factor", "100"), "tasks at once"),
        (("--owners", "--hosts", "1", "--load-factor", "0.01", "--seed", "3"), "no job"),
    ],
)
def test_a_simulation_without_a_trace_has_limits(options, complaint):
    done = without_trace(*options)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert complaint in line


def test_the_plot_shows_a_files_name_as_text(simulate, tmp_path):
    simulate("--free", "--plot", "out.svg", name="<b>&\x1b.csv")
    texts = [one.text for one in ElementTree.parse(tmp_path / "out.svg").findall("{*}text")]
    assert {"<b>&\\x1b.csv", "1.667", *POLICIES} <= {*texts}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--policy", "sojurn"), "Did you mean sojourn?"),
        (("--hosts", "2,speed=nan"), "--hosts cannot be"),
        (("--hosts", "1000000000"), "At most 5,000 hosts"),
        (("--cost", "thaw=1s"), "--cost cannot be"),
        (("--load-factor", "nan"), "from 0.01 to 100"),
        (("--batch", "--hosts", "2,memory=1G"), "ample memory"),
        (("--plot", "out.png"), "ends in .svg"),
        (("--seed", "1"), "--seed needs --owners"),
        (("--owners", "--batch"), "--batch does not go with --owners"),
        (("--owners", "--policy", "easy"), "Choose from kill"),
        (("--owners", "--checkpoint-every", "0"), "1s or more"),
        (("--owners", "--hosts", "2,memory=1G"), "ample memory"),
    ],
)
def test_a_wrong_option_gets_one_line(simulate, options, complaint):
    (line,) = simulate(*options, expect=2).stderr.splitlines()
    assert complaint in line


def test_other_commands_do_not_load_the_simulator():
    script = "import sys, sojourn.cli.main; print([name for name in sys.modules if 'simulator' in name])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
