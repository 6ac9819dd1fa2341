import asyncio
import grp
import threading

from sojourn.system import account_lookup


def test_a_look_up_that_outlasts_its_event_loop_does_not_hinder_the_next_loop(monkeypatch):
    may_answer, look_up = threading.Event(), grp.getgrgid
    monkeypatch.setattr(grp, "getgrgid", lambda gid: may_answer.wait() and look_up(gid))

    async def leave_unanswered():
        asking = asyncio.create_task(account_lookup.group_name(0))
        await asyncio.sleep(0)
        asking.cancel()

    asyncio.run(leave_unanswered())
    may_answer.set()
    assert asyncio.run(account_lookup.group_name(0)) == "root"
