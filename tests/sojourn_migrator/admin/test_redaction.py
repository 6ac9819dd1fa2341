import pytest

from sojourn_migrator.admin.doctor.redaction import Redactor

TIME = "2026-03-01 12:00:00,123"


@pytest.fixture(scope="module")
def redactor():
    return Redactor({"lab-07"})


@pytest.mark.parametrize(
    "line",
    [
        f"{TIME} INFO k3f9.0 exited with status 137.",
        f"{TIME} WARNING k3f9.0 is still here, and lab-07 goes down.",
        f"{TIME} ERROR Cannot write to the journal, and will retry: No space left on device.",
        "Traceback (most recent call last):",
        "",
    ],
)
def test_what_sojourn_wrote_is_kept(redactor, line):
    assert redactor.log_line(line) == line


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("mysql --password 1234 -h lab-07", "[…]"),
        ("A heartbeat was not delivered. https://root:1234@lab-07:2379/v3", "A heartbeat was not delivered. […]"),
        ("KeyError: 'PIN=1234'", "KeyError: […]"),
        ("ValueError: 4111111111111111", "ValueError: […]"),
        ("ValueError: 1234 5678 9012 3456", "ValueError: […]"),
        ("KeyError: 48213", "KeyError: […]"),
        ("KeyError: (48213, 7)", "KeyError: ([…]"),
        ("k3f9.0 exited with status 1234 5678 9012", "k3f9.0 exited with status 1234 […]"),
        ("k3f9.0 exited with status 1234, 5678", "k3f9.0 exited with status 1234, […]"),
        ("Started k3f9.0 for пароль\x1b[2J", "Started k3f9.0 for […]"),
        ('  File "/home/ann/v/sojourn_migrator/main.py", line 7, in serve', "  File sojourn_migrator/main.py, line 7"),
        ('  File "/home/ann/sojourn/hunter2.py", line 7, in serve', "File […]"),
    ],
)
def test_what_others_wrote_is_left_out(redactor, line, kept):
    assert redactor.log_line(line) == kept
