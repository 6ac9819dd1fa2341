"""The state of processes and threads."""

import pytest

from tests.cluster.invisible.harness import WAYS, assert_unnoticed, programs


@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried(lab, way):
    assert_unnoticed(lab, programs("process"), way)
