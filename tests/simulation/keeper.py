"""A pod: the keeper's side of a dump, a restore and a signal request, and the copy of the task that it holds."""

from collections import deque
from typing import NamedTuple

from sojourn.errors import SojournError
from sojourn.model.signals import SignalAction
from sojourn.protocol import signals

MOVE_HOLD, PATIENCE_SECONDS = "move", 10.0


class Image(NamedTuple):
    """A task as it was dumped, with the state that its keeper sends along."""

    count: int  # the last number that it wrote to its file
    heard: tuple[int, ...]  # the signal requests that have taken effect on it
    holds: frozenset[str]
    tokens: tuple[int, ...]


class Pod:
    def __init__(self, machine, name, spec, epoch):
        self.machine, self.world, self.name, self.task, self.epoch = machine, machine.world, name, spec.task, epoch
        self.leased, self._lease_until = spec.lease_seconds is not None, 0.0
        self.alive, self.begun, self.exit_code = True, False, None
        self.count, self.heard, self.holds = 0, (), set()
        self.tokens, self.told_directly_at = deque(), 0.0
        self._dumping = self._committed = False
        self._restored = self._never = None
        self.on_end = lambda: None
        machine.pods[name] = self

    @property
    def has_lease(self):
        return not self.leased or self.machine.monotonic() < self._lease_until

    def extend_lease(self, until):
        self._lease_until = until

    def start(self):
        if not self.has_lease:
            raise SojournError("It has no lease.")
        if not self.begun:
            self.begin(afresh=True)

    def doubt(self, epoch):
        self.holds.add(signals.DOUBT_HOLD)
        self.world.judge.kept(self, epoch)

    def begin(self, afresh):
        """`afresh` means that it does not carry on from a copy that was running."""
        self.begun = True
        self.world.judge.began(self, afresh)

    def prepare_dump(self):
        if self._committed:
            raise SojournError("The task's last move is still in doubt.")
        self.roll_back()
        self._dumping = True

    def dump(self):
        if not self._dumping:
            raise SojournError("The move was given up before the freeze.")
        image = Image(self.count, self.heard, frozenset(self.holds - {signals.DOUBT_HOLD}), tuple(self.tokens))
        self.holds.add(MOVE_HOLD)
        return image

    def commit(self):
        if MOVE_HOLD not in self.holds:
            raise SojournError("The task has already resumed on the source.")
        self._committed = True

    def abandon(self):
        """Roll back unless committed, because the migrator has died or has been silent for too long."""
        if not self._committed:
            self.roll_back()

    def roll_back(self, only_committed=False):
        if self._committed or not only_committed:
            self._dumping = self._committed = False
            self.holds.discard(MOVE_HOLD)

    def restore(self, image, afresh):
        self._restored = image, afresh

    def resume(self):
        """Resume the restored copy. Return None if it has run, and otherwise why it never will."""
        if not (self.begun or self._never):
            if self._restored is None or not self.has_lease or self.world.unlucky(3):
                self._never = "CRIU failed, or no lease came."
            else:
                image, afresh = self._restored
                self.count, self.heard, self.holds = image.count, image.heard, set(image.holds)
                self.tokens.extend(image.tokens)
                self.begin(afresh)
        return self._never

    def tell(self, batch):
        if MOVE_HOLD in self.holds:
            return False
        for request in batch:
            if self.alive and signals.accept(self, request, self.machine.wall_time()):
                self.world.judge.hears(self, request)
                self.heard += (request.token,)
                self.holds -= set(signals.HOLDS_LIFTED_BY.get(request.action, ()))
                self.holds |= (
                    {signals.HOLD_PLACED_BY[request.action]} if request.action in signals.HOLD_PLACED_BY else set()
                )
                if (
                    request.action is SignalAction.CANCEL and self.world.random.random() < 0.5
                ):  # or it ignores the signal
                    self.exit(128 + request.signal)
        return True

    def exit(self, code):
        if self.alive and self.begun:
            self.exit_code = code
            self.world.judge.exited(self, code)
            self._end()

    def perish(self):
        if self.alive:
            self.world.judge.perished(self)
            self._end()

    def stop(self):
        """End the copy because the migrator has decided so."""
        if self.alive:
            self.world.judge.destroyed(self)
            self._end()

    def _end(self):
        self.alive = False
        self.on_end()
