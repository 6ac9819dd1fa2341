"""The descriptor of a ZeroMQ socket signals only a change, so the risk is a message that nobody looks for."""

import asyncio

import pytest
import zmq
import zmq.asyncio

from sojourn.rpc.zmq_router import RouterSocket


@pytest.mark.parametrize("gathering", [[False], [True], [True, False]])
def test_every_message_of_one_part_is_taken_and_answered_in_order(gathering):
    async def scenario(context):
        router, dealer = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
        dealer.connect(f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}")
        later = asyncio.get_running_loop().call_soon
        board = RouterSocket(router, lambda connection, message: later(board.reply, connection, message.bytes))
        for turn, count in enumerate((1, 200, 1, 33, 2, 1)):
            board.gather(gathering[turn % len(gathering)])
            await dealer.send_multipart([b"in", b"three", b"parts"])
            sent = [b"%d" % number for number in range(count)]
            for message in sent:
                await dealer.send(message)
            assert [await dealer.recv() for _ in sent] == sent
        board.close()

    context = zmq.asyncio.Context()
    try:
        asyncio.run(asyncio.wait_for(scenario(context), 120))
    finally:
        context.destroy(linger=0)
