"""ZeroMQ's descriptor is edge-triggered, so these tests check that no message is left waiting unnoticed."""

import asyncio

import pytest
import zmq
import zmq.asyncio

from sojourn.rpc.zmq_router import RouterSocket


@pytest.mark.parametrize("batching", [[False], [True], [True, False]])
def test_every_single_part_message_is_received_and_answered_in_order(batching):
    async def scenario(context):
        router, dealer = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
        dealer.connect(f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}")
        later = asyncio.get_running_loop().call_soon
        server = RouterSocket(router, lambda connection, message: later(server.reply, connection, message.bytes))
        for turn, count in enumerate((1, 200, 1, 33, 2, 1)):
            server.set_batching(batching[turn % len(batching)])
            await dealer.send_multipart([b"in", b"three", b"parts"])
            sent = [b"%d" % number for number in range(count)]
            for message in sent:
                await dealer.send(message)
            assert [await dealer.recv() for _ in sent] == sent
        server.close()

    context = zmq.asyncio.Context()
    try:
        asyncio.run(asyncio.wait_for(scenario(context), 120))
    finally:
        context.destroy(linger=0)
