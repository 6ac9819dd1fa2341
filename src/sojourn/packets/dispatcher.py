"""Connects the pure schedule to the ledger and to the workers' sockets, in one background thread.

Any thread may call the dispatcher's methods. The dispatcher never calls the main program's code, and reports to the
main program only through the `events` queue.
"""

import queue
import socket
import sqlite3
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model.record import Record
from sojourn.packets import frames, schedule
from sojourn.packets.events import BarrierPassed, Event, PacketsFinished, PayloadWanted, PoolFailed
from sojourn.packets.failures import PacketError, PoolError
from sojourn.packets.frames import PacketResult
from sojourn.packets.ledger import Ledger, LedgerEntry
from sojourn.packets.worker_connection import WorkerConnection
from sojourn.packets.worker_server import JOINED, LOST, Ready, WorkerServer

TRIES = 3
MAX_UNFINISHED = 10_000_000
MAX_BARRIERS = 10_000


class Packet(NamedTuple):
    """Holds a piece of work as the main program submits it."""

    function: bytes
    payload: bytes | None = None
    receipt: bytes | None = None  # stored instead of the payload, which is requested when a worker needs it
    key: bytes | None = None  # identifies the packet in a later run
    digest: bytes | None = None  # the digest of the content, if the key is a name that the main program chose


class RetryPolicy(Record, frozen=True):
    """Says how often a packet is run again after it has killed its worker (`tries`) or failed (`retries`)."""

    tries: int = TRIES
    retries: int = 0
    retry_failed: bool = False  # whether to run the packets again that failed in an earlier run


class PoolStatus(Record, frozen=True):
    """Tells the autoscaler how many workers the packets could use, and which workers there are."""

    demand: int  # the peak since the previous status
    silent: frozenset[str]
    responsive: dict[str, bool]  # whether each responsive worker is retiring, by task
    lost: tuple[str, ...]  # the workers that have disconnected since the previous status


class Dispatcher:
    """Sends submitted packets to workers, and commits each result to the ledger before announcing it."""

    def __init__(self, ledger: Ledger, setup: frames.Setup, retry_policy: RetryPolicy) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.scaling_needed = threading.Event()
        self._ledger, self._retry_policy = ledger, retry_policy
        self._schedule, self._server = schedule.Schedule(retry_policy.tries, retry_policy.retries), WorkerServer(setup)
        self.secret = self._server.secret
        self._lock, self._guard = threading.Lock(), _LedgerGuard(ledger, self.fail)
        self._results: list[tuple[bytes, bool, int]] = []  # results that are not yet in the ledger
        self._to_flush: set[WorkerConnection] = set()  # workers that may have data to be sent to them
        self._awaiting_payload: dict[int, set[WorkerConnection]] = {}  # the waiting workers, by packet
        self._moving: Collection[str] = ()
        self._lost: list[str] = []
        self._peak_demand = self._known_demand = 0
        self._has_begun = self._closing = False
        self.error: SojournError | None = None
        self._thread = threading.Thread(target=self._run, name="sojourn-dispatcher", daemon=True)
        self._thread.start()

    # The main program calls these methods.

    def submit(self, packet: Packet) -> int:
        """Add a packet, and return its number, which is higher than all earlier ones.

        If the ledger has the packet's result from an earlier run, the packet finishes at once.
        """
        with self._lock, self._guard:
            self._require_open()
            ledger, key = self._ledger, packet.key
            if self._schedule.unfinished >= MAX_UNFINISHED:
                raise PacketError(f"At most {MAX_UNFINISHED} packets can be unfinished at once.", ErrorKind.REFUSED)
            if key and packet.digest and ledger.find_in_this_run(key):
                raise PacketError("This run has a packet of that name already.", ErrorKind.USAGE)
            if key and not packet.digest and not self._has_begun:
                ledger.check_first_packet(key)
            self._has_begun = True
            if key and (entry := ledger.find_earlier(key)):
                if entry.digest != packet.digest:
                    raise ledger.other_work_error(f"it has another packet named {key.decode(errors='replace')}")
                if entry.finished and not (entry.failed and self._retry_policy.retry_failed):
                    return self._carry_over(entry)
                ledger.remove(entry.number)
            function = ledger.add_function(packet.function)
            return self._add(ledger.add(function, packet.payload, packet.receipt, key, packet.digest))

    def resume_one(self) -> int | None:
        """Submit the first packet of an earlier run that this run has not submitted, and return its number."""
        with self._lock, self._guard:
            self._require_open()
            if not (entry := self._ledger.find_earlier()):
                return None
            if not self._has_begun:
                self._ledger.check_title()
            self._has_begun = True
            return self._carry_over(entry)

    def supply(self, packet: int, payload: bytes) -> None:
        """Provide the payload that a `PayloadWanted` event asked for."""
        with self._lock, self._guard:
            for worker in self._awaiting_payload.pop(packet, ()):
                if packet in worker.backlog:
                    worker.backlog[packet] = payload
                    self._to_flush.add(worker)
            self._server.wake()

    def repeat_payload_requests(self) -> None:
        """Emit `PayloadWanted` again for every payload that a worker is still waiting for."""
        with self._lock:
            self._to_flush.update(*self._awaiting_payload.values())
            self._awaiting_payload.clear()
            self._server.wake()

    def withdraw(self, packet: int, *, unless_running: bool = False, then: Event | None = None) -> bool:
        """End a packet without a result, and return whether this call ended it.

        If it did, the event `then` is emitted before any barrier that was waiting for the packet passes.
        """
        with self._lock, self._guard:
            if self.error or (unless_running and self._schedule.is_running(packet)):
                return False
            if withdrawn := self._schedule.withdraw(packet, time.monotonic()):
                self._ledger.remove(packet)
                self._awaiting_payload.pop(packet, None)
                self._server.wake()
                if then:
                    self.events.put(then)
            return withdrawn

    def is_running(self, packet: int) -> bool:
        with self._lock, self._guard:
            return self._schedule.is_running(packet)

    def find_unfinished(self, key: bytes) -> int | None:
        with self._lock, self._guard:
            packet = self._ledger.find_in_this_run(key)
            return packet if packet and packet in self._schedule else None

    def add_barrier(self) -> None:
        with self._lock, self._guard:
            self._require_open()
            if self._schedule.barriers >= MAX_BARRIERS:
                raise PacketError(f"At most {MAX_BARRIERS} barriers can wait at once.", ErrorKind.REFUSED)
            self._schedule.add_barrier()
            self._update_demand()

    def take(self, packets: list[int]) -> list[tuple[bytes | None, PacketResult]]:
        """Return the keys and results of finished packets. Each result can be taken only once."""
        with self._lock, self._guard:
            rows = [self._ledger.take(packet) for packet in packets]
        return [(key, frames.decode_result(result)) for key, result in rows]

    def fail(self, error: SojournError) -> None:
        if self.error is None:
            self.error = error
            self.events.put(PoolFailed(error))
            self._server.wake()

    def close(self) -> None:
        """Close the connections, which ends the workers. Unfinished packets stay in the ledger."""
        self._closing = True
        self._server.wake()
        self._thread.join()
        with self._lock, self._guard:
            self._ledger.close()

    # The autoscaler calls these methods.

    def listen(self, listener: socket.socket) -> None:
        with self._lock, self._guard:
            self._require_open()
            self._server.listen(listener)

    def take_status(self, known_demand: int, moving: Collection[str]) -> PoolStatus:
        """Return the demand and the workers' states, and record which workers are `moving`.

        Afterwards, `scaling_needed` is set when a worker is lost or falls silent, or when the demand grows well beyond
        `known_demand`.
        """
        with self._lock, self._guard:
            workers, demand = self._server.workers.values(), max(self._peak_demand, self._schedule.demand)
            lost, self._lost, self._peak_demand = tuple(self._lost), [], 0
            self._moving, self._known_demand = moving, max(known_demand, demand)
            silent = frozenset(worker.task for worker in workers if worker.silent)
            return PoolStatus(demand, silent, {one.task: one.retiring for one in workers if not one.silent}, lost)

    def retire(self, task: str) -> None:
        with self._lock, self._guard:
            if worker := self._server.workers.get(task):
                worker.retiring = True
                self._schedule.retire(task)
                self._server.wake()

    def drop_if_silent(self, task: str) -> None:
        """Stop waiting for a silent worker whose task has ended.

        A worker that is not silent keeps its connection, so that the results it has sent are still read.
        """
        with self._lock, self._guard:
            if (worker := self._server.workers.get(task)) and worker.silent:
                self._server.disconnect(worker)
                self._lose(worker, time.monotonic())
                self._server.wake()

    # The remaining methods run under the lock, which `_run` takes for each round.

    def _require_open(self) -> None:
        if self.error or self._closing:
            raise self.error or PoolError("The pool has been shut down.")

    def _carry_over(self, entry: LedgerEntry) -> int:
        packet = self._ledger.carry_over(entry)
        if not entry.finished:
            return self._add(packet)
        self.events.put(PacketsFinished([packet], replayed=True))
        return packet

    def _add(self, packet: int) -> int:
        self._schedule.add(packet)
        self._update_demand()
        return packet

    def _update_demand(self) -> None:
        self._peak_demand = demand = max(self._peak_demand, self._schedule.demand)
        if demand > 1.5 * self._known_demand:
            self._known_demand = demand
            self.scaling_needed.set()
        self._server.wake()

    def _run(self) -> None:
        try:
            while not (self._closing or self.error):
                ready = self._server.wait()
                with self._lock, self._guard:
                    self._round(ready, time.monotonic())
        except SojournError as error:
            self.fail(error)
        except OSError as error:
            self.fail(PoolError(f"The connections to the workers failed: {explain(error)}."))
        except BaseException as error:  # Fail the pool, so that no caller waits for ever.
            self.fail(PoolError(f"Sojourn met a bug ({error!r})."))
            raise
        finally:
            with self._lock, self._guard:
                self._server.close()

    def _round(self, ready: Ready, now: float) -> None:
        for worker, message in self._server.receive(ready, now):
            self._handle(worker, message, now)
        for worker in self._server.find_silent(self._moving, now):
            worker.silent = True
            self._schedule.mark_silent(worker.task, now)
            self.scaling_needed.set()
        for order in self._schedule.plan(now):
            if target := self._server.workers.get(order.worker):
                self._execute(target, order, now)
        while self._to_flush:
            if (worker := self._to_flush.pop()).task in self._server.workers:
                self._send_backlog(worker)
                self._server.flush(worker)
        results, self._results = self._results, []
        self._ledger.finish(results)
        self._ledger.commit()  # Results must be in the ledger before they are announced.
        if results:
            self.events.put(PacketsFinished([packet for _, _, packet in results]))
        while self._schedule.pass_barrier():
            self.events.put(BarrierPassed())
            self._server.wake()

    def _handle(self, worker: WorkerConnection, message: object, now: float) -> None:
        if message is LOST:
            self._lose(worker, now)
            return
        self._to_flush.add(worker)
        if worker.silent:
            worker.silent = False
            self._schedule.mark_responsive(worker.task)
        match message:
            case frames.PacketDone(packet, seconds, failed, outcome):
                worker.forget(packet)
                if self._schedule.finished(worker.task, packet, seconds, now, failed=failed):
                    self._add_result(packet, outcome, failed)
            case frames.RunnerDied(packet, cause):
                worker.forget(packet)
                if self._schedule.runner_died(worker.task, packet, now):
                    self._fail_fatal_packet(packet, f"its process {cause}")
            case frames.PacketsReturned(packets):
                self._schedule.returned(worker.task, worker.finish_recall(packets), now)
            case _ if message is JOINED:
                self._schedule.join(worker.task)

    def _lose(self, worker: WorkerConnection, now: float) -> None:
        self._lost.append(worker.task)
        self.scaling_needed.set()
        if packet := self._schedule.lost(worker.task, now):
            self._fail_fatal_packet(packet, f"the whole task {worker.task} ended")

    def _add_result(self, packet: int, outcome: bytes, failed: bool) -> None:
        self._results.append((outcome, failed, packet))
        self._awaiting_payload.pop(packet, None)

    def _fail_fatal_packet(self, packet: int, cause: str) -> None:
        tries = self._retry_policy.tries
        problem = f"The packet killed its worker {f'{tries} times' if tries > 1 else 'once'}. The last time, {cause}."
        self._add_result(packet, frames.encode(PacketResult(problem=problem)), True)

    def _execute(self, worker: WorkerConnection, order: schedule.Order, now: float) -> None:
        self._to_flush.add(worker)
        match order:
            case schedule.AssignOrder(_, packets):
                worker.backlog |= dict.fromkeys(packets)
            case schedule.StopOrder(_, packets):
                worker.stop(packets)
            case schedule.RecallOrder(_, packets):
                worker.recall(packets)
            case schedule.DismissOrder():
                self._server.disconnect(worker)
                self._lose(worker, now)

    def _send_backlog(self, worker: WorkerConnection) -> None:
        while worker.backlog and worker.has_room:
            packet, supplied = next(iter(worker.backlog.items()))
            stored = self._ledger.packet(packet)
            if (payload := stored.payload if supplied is None else supplied) is None:
                if packet not in self._awaiting_payload:
                    self.events.put(PayloadWanted(packet, stored.key, stored.receipt or b""))
                self._awaiting_payload.setdefault(packet, set()).add(worker)
                return
            if stored.function != worker.function_id:
                worker.define(stored.function, self._ledger.function(stored.function), packet)
            worker.send(packet, payload)


class _LedgerGuard:
    """Fails the whole pool on an SQLite error, because the ledger may have lost its uncommitted changes."""

    def __init__(self, ledger: Ledger, fail: Callable[[SojournError], None]) -> None:
        self._ledger, self._fail = ledger, fail

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, sqlite3.Error):
            self._fail(translated := self._ledger.translate_error(error))
            raise translated from None
