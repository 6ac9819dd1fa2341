"""The tunnels lead to every other host whose address can be found."""

import asyncio
from unittest.mock import Mock

from sojourn.membership.members import Member, Role
from sojourn_migrator.host.overlay_sync import OverlaySync


def test_a_mistyped_address_costs_only_its_own_host():
    addresses, environment, transport = {"h2": "lab..example", "h3": "192.0.2.3"}, Mock(), Mock()
    transport.members.hosts.return_value = list(addresses)
    transport.members.find = lambda host, _: Member(host, Role.MIGRATOR, "", addresses[host])

    asyncio.run(OverlaySync(environment, transport).update_peers())

    environment.overlay.prepare.assert_called_once_with(frozenset({"192.0.2.3"}))
