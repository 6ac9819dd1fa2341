"""A host that has been forgotten."""

import asyncio
from unittest.mock import AsyncMock, Mock

from sojourn_migrator.service.fencing import Fencing


def test_every_pod_is_ended_though_a_move_finishes_meanwhile():
    in_doubt, other = Mock(handed_over_at=1.0), Mock(dormant=False, record=Mock(stray=None), pod=Mock(stop=AsyncMock()))
    departures = Mock(under_way={"move": Mock(task=in_doubt)}, tasks=Mock(held={"k3f9.0": other}, reserved={}))
    departures.tasks.discard = AsyncMock(side_effect=lambda _: departures.under_way.clear())

    asyncio.run(Fencing(departures, Mock(under_way={}), None)._end_all())

    other.pod.kill.assert_called_once()
