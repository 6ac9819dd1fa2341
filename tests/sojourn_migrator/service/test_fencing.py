"""A host that has been forgotten ends its pods."""

import asyncio
from unittest.mock import AsyncMock, Mock

from sojourn_migrator.service.fencing import Fencing


def test_every_pod_is_ended_though_a_move_finishes_meanwhile():
    in_doubt = Mock(handed_over_at=1.0)
    other = Mock(handed_over_at=None, state=Mock(plain_process=None), handle=Mock(stop=AsyncMock()))
    outgoing = Mock(under_way={"move": Mock(task=in_doubt)})
    outgoing.context.tasks.active.return_value = [in_doubt, other]
    outgoing.context.tasks.discard = AsyncMock(side_effect=lambda _: outgoing.under_way.clear())

    asyncio.run(Fencing(outgoing, Mock(under_way={}), None)._end_all())

    outgoing.context.tasks.discard.assert_awaited_once_with(in_doubt)
    other.handle.kill.assert_called_once()
