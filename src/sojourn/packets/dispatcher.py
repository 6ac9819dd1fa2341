"""The shell around the schedule: one thread that joins it to the ledger and to the workers' sockets.

Its methods are for any thread. It calls none of the main program's code, which hears from it through `events`.
"""

import queue
import socket
import sqlite3
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.packets import frames, schedule
from sojourn.packets.events import Broken, Event, Finished, Passed, Wanted
from sojourn.packets.failures import PacketError, PoolError
from sojourn.packets.frames import Outcome
from sojourn.packets.ledger import Entry, Ledger
from sojourn.packets.worker_connection import WorkerConnection
from sojourn.packets.worker_server import JOINED, LOST, WorkerServer

TRIES = 3
MAX_UNFINISHED = 10_000_000
MAX_BARRIERS = 10_000


class Packet(NamedTuple):
    function: bytes
    payload: bytes | None = None
    receipt: bytes | None = None  # instead of the payload
    key: bytes | None = None  # what a later run knows it by
    digest: bytes | None = None  # of its content, if the key is a name that the main program chose


@dataclass(frozen=True)
class Handling:
    tries: int = TRIES
    retries: int = 0
    retry_failed: bool = False  # of what failed in an earlier run


@dataclass(frozen=True)
class Census:
    demand: int  # the highest since the last census
    absent: frozenset[str]
    present: dict[str, bool]  # whether each is retiring
    gone: tuple[str, ...]  # since the last census


class Dispatcher:
    def __init__(self, ledger: Ledger, setup: frames.Setup, handling: Handling) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.staff_wanted = threading.Event()
        self._ledger, self._handling = ledger, handling
        self._schedule, self._board = schedule.Schedule(handling.tries, handling.retries), WorkerServer(setup)
        self.secret = self._board.secret
        self._lock, self._guard = threading.Lock(), _Guard(ledger, self.fail)
        self._results: list[tuple[bytes, bool, int]] = []  # not yet in the ledger
        self._stirred: set[WorkerConnection] = set()  # that may have something to be sent
        self._asked: dict[int, set[WorkerConnection]] = {}  # by the packet whose payload they wait for
        self._moving: Collection[str] = ()
        self._gone: list[str] = []
        self._peak_demand = self._known_demand = 0
        self._has_begun = self._closing = False
        self.error: SojournError | None = None
        self._thread = threading.Thread(target=self._run, name="sojourn-dispatcher", daemon=True)
        self._thread.start()

    # For the main program's side.

    def submit(self, packet: Packet) -> int:
        """Returns its number, which rises. If an earlier run has its result, it is finished at once."""
        with self._lock, self._guard:
            self._check()
            ledger, key = self._ledger, packet.key
            if self._schedule.unfinished >= MAX_UNFINISHED:
                raise PacketError(f"{MAX_UNFINISHED} packets are unfinished already.", ErrorKind.REFUSED)
            if key and packet.digest and ledger.in_this_run(key):
                raise PacketError("This run has a packet of that name already.", ErrorKind.USAGE)
            if key and not packet.digest and not self._has_begun:
                ledger.check_first(key)
            self._has_begun = True
            if key and (entry := ledger.earlier(key)):
                if entry.digest != packet.digest:
                    raise ledger.refusal(f"it has another packet named {key.decode(errors='replace')}")
                if entry.finished and not (entry.failed and self._handling.retry_failed):
                    return self._take_up(entry)
                ledger.remove(entry.number)
            function = ledger.add_function(packet.function)
            return self._add(ledger.add(function, packet.payload, packet.receipt, key, packet.digest))

    def resume_one(self) -> int | None:
        """Submits the first packet of an earlier run that this one has not."""
        with self._lock, self._guard:
            self._check()
            if not (entry := self._ledger.earlier()):
                return None
            if not self._has_begun:
                self._ledger.check_maker()
            self._has_begun = True
            return self._take_up(entry)

    def supply(self, packet: int, payload: bytes) -> None:
        with self._lock, self._guard:
            for link in self._asked.pop(packet, ()):
                if packet in link.backlog:
                    link.backlog[packet] = payload
                    self._stirred.add(link)
            self._board.wake()

    def ask_again(self) -> None:
        """For every payload that a worker still waits for."""
        with self._lock:
            self._stirred.update(*self._asked.values())
            self._asked.clear()
            self._board.wake()

    def withdraw(self, packet: int, *, unless_running: bool = False, then: Event | None = None) -> bool:
        """True if it is hereby ended with no result. `then` comes before any barrier that this lets pass."""
        with self._lock, self._guard:
            if self.error or (unless_running and self._schedule.is_running(packet)):
                return False
            if withdrawn := self._schedule.withdraw(packet, time.monotonic()):
                self._ledger.remove(packet)
                self._asked.pop(packet, None)
                self._board.wake()
                if then:
                    self.events.put(then)
            return withdrawn

    def is_running(self, packet: int) -> bool:
        with self._lock, self._guard:
            return self._schedule.is_running(packet)

    def unfinished_named(self, key: bytes) -> int | None:
        with self._lock, self._guard:
            packet = self._ledger.in_this_run(key)
            return packet if packet and packet in self._schedule else None

    def add_barrier(self) -> None:
        with self._lock, self._guard:
            self._check()
            if self._schedule.barriers >= MAX_BARRIERS:
                raise PacketError(f"{MAX_BARRIERS} barriers are waiting already.", ErrorKind.REFUSED)
            self._schedule.add_barrier()
            self._note_demand()

    def take(self, packets: list[int]) -> list[tuple[bytes | None, Outcome]]:
        """The keys and results of finished packets. Each can be taken once."""
        with self._lock, self._guard:
            rows = [self._ledger.take(packet) for packet in packets]
        return [(key, frames.decode_outcome(result)) for key, result in rows]

    def fail(self, error: SojournError) -> None:
        if self.error is None:
            self.error = error
            self.events.put(Broken(error))
            self._board.wake()

    def close(self) -> None:
        """The workers end with their connections. What is unfinished stays in the ledger."""
        self._closing = True
        self._board.wake()
        self._thread.join()
        with self._lock, self._guard:
            self._ledger.close()

    # For whoever finds the workers.

    def listen(self, listener: socket.socket) -> None:
        with self._lock, self._guard:
            self._check()
            self._board.listen(listener)

    def census(self, known_demand: int, moving: Collection[str]) -> Census:
        """`staff_wanted` is set when a worker goes, or the demand grows well beyond what is known."""
        with self._lock, self._guard:
            links, demand = self._board.links.values(), max(self._peak_demand, self._schedule.demand)
            gone, self._gone, self._peak_demand = tuple(self._gone), [], 0
            self._moving, self._known_demand = moving, max(known_demand, demand)
            absent = frozenset(link.task for link in links if link.absent)
            return Census(demand, absent, {link.task: link.retiring for link in links if not link.absent}, gone)

    def retire(self, task: str) -> None:
        with self._lock, self._guard:
            if link := self._board.links.get(task):
                link.retiring = True
                self._schedule.retire(task)
                self._board.wake()

    def give_up_on(self, task: str) -> None:
        """Its task has ended, so it is not waited for. What it had still sent is read as ever."""
        with self._lock, self._guard:
            if (link := self._board.links.get(task)) and link.absent:
                self._board.hang_up(link)
                self._lose(link, time.monotonic())
                self._board.wake()

    # The rest is under the lock.

    def _check(self) -> None:
        if self.error or self._closing:
            raise self.error or PoolError("The pool has been shut down.")

    def _take_up(self, entry: Entry) -> int:
        packet = self._ledger.take_up(entry)
        if not entry.finished:
            return self._add(packet)
        self.events.put(Finished([packet], replayed=True))
        return packet

    def _add(self, packet: int) -> int:
        self._schedule.add(packet)
        self._note_demand()
        return packet

    def _note_demand(self) -> None:
        self._peak_demand = demand = max(self._peak_demand, self._schedule.demand)
        if demand > 1.5 * self._known_demand:
            self._known_demand = demand
            self.staff_wanted.set()
        self._board.wake()

    def _run(self) -> None:
        try:
            while not (self._closing or self.error):
                ready = self._board.wait()
                with self._lock, self._guard:
                    self._round(ready, time.monotonic())
        except SojournError as error:
            self.fail(error)
        except OSError as error:
            self.fail(PoolError(f"The workers cannot be served: {explain(error)}."))
        except BaseException as error:  # nobody must be left waiting
            self.fail(PoolError(f"Sojourn met a bug ({error!r})."))
            raise
        finally:
            with self._lock, self._guard:
                self._board.close()

    def _round(self, ready: Any, now: float) -> None:
        for link, message in self._board.hear(ready, now):
            self._heed(link, message, now)
        for link in self._board.fallen_silent(self._moving, now):
            link.absent = True
            self._schedule.absent(link.task, now)
            self.staff_wanted.set()
        for order in self._schedule.plan(now):
            if link_to := self._board.links.get(order.worker):
                self._carry_out(link_to, order, now)
        while self._stirred:
            if (link := self._stirred.pop()).task in self._board.links:
                self._send_backlog(link)
                self._board.flush(link)
        results, self._results = self._results, []
        self._ledger.finish(results)
        self._ledger.commit()  # before anybody hears of them
        if results:
            self.events.put(Finished([packet for _, _, packet in results]))
        while self._schedule.pass_barrier():
            self.events.put(Passed())
            self._board.wake()

    def _heed(self, link: WorkerConnection, message: object, now: float) -> None:
        if message is LOST:
            self._lose(link, now)
            return
        self._stirred.add(link)
        if link.absent:
            link.absent = False
            self._schedule.present(link.task)
        match message:
            case frames.Done(packet, seconds, failed, outcome):
                link.forget(packet)
                if self._schedule.finished(link.task, packet, seconds, now, failed=failed):
                    self._settle(packet, outcome, failed)
            case frames.Died(packet, how):
                link.forget(packet)
                if self._schedule.killed(link.task, packet, now):
                    self._condemn(packet, f"its process {how}")
            case frames.Returned(packets):
                self._schedule.returned(link.task, link.returned(packets), now)
            case _ if message is JOINED:
                self._schedule.join(link.task)

    def _lose(self, link: WorkerConnection, now: float) -> None:
        self._gone.append(link.task)
        self.staff_wanted.set()
        if packet := self._schedule.lost(link.task, now):
            self._condemn(packet, f"the whole task {link.task} ended")

    def _settle(self, packet: int, outcome: bytes, failed: bool) -> None:
        self._results.append((outcome, failed, packet))
        self._asked.pop(packet, None)

    def _condemn(self, packet: int, how: str) -> None:
        tries = self._handling.tries
        problem = f"The packet killed its worker {f'{tries} times' if tries > 1 else 'once'}. The last time, {how}."
        self._settle(packet, frames.encode(Outcome(problem=problem)), True)

    def _carry_out(self, link: WorkerConnection, order: schedule.Order, now: float) -> None:
        self._stirred.add(link)
        match order:
            case schedule.Give(_, packets):
                link.backlog |= dict.fromkeys(packets)
            case schedule.Stop(_, packets):
                link.stop(packets)
            case schedule.Recall(_, packets):
                link.recall(packets)
            case schedule.Dismiss():
                self._board.hang_up(link)
                self._lose(link, now)

    def _send_backlog(self, link: WorkerConnection) -> None:
        while link.backlog and link.has_room:
            packet, supplied = next(iter(link.backlog.items()))
            stored = self._ledger.packet(packet)
            if (payload := stored.payload if supplied is None else supplied) is None:
                if packet not in self._asked:
                    self.events.put(Wanted(packet, stored.key, stored.receipt or b""))
                self._asked.setdefault(packet, set()).add(link)
                return
            if stored.function != link.function:
                link.define(stored.function, self._ledger.function(stored.function), packet)
            link.send(packet, payload)


class _Guard:
    """A ledger that fails breaks the pool, since it may have lost what it had not committed."""

    def __init__(self, ledger: Ledger, fail: Callable[[SojournError], None]) -> None:
        self._ledger, self._fail = ledger, fail

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, sqlite3.Error):
            self._fail(trouble := self._ledger.trouble(error))
            raise trouble from None
