"""Prometheus counters and histograms of finished moves."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from sojourn.model.moves import RESTORE_MODE, MoveInfo, MoveOutcome

_FREEZE_BUCKETS = (0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)
_MOVE_BUCKETS = (0.5, 1, 2, 5, 10, 30, 60, 180, 600)


class MoveMetrics:
    """Counts the moves that have finished since this balancer began to lead. Restores are not counted."""

    def __init__(self) -> None:
        self.registry = ours = CollectorRegistry()
        self._moves = Counter("sojourn_moves", "Finished moves.", ["outcome"], registry=ours)
        self._sent = Counter("sojourn_move_sent_bytes", "Bytes sent by moves.", registry=ours)
        self._freezes = Histogram(
            "sojourn_move_freeze_seconds", "Freezes of successful moves.", registry=ours, buckets=_FREEZE_BUCKETS
        )
        self._durations = Histogram(
            "sojourn_move_duration_seconds", "Durations of successful moves.", registry=ours, buckets=_MOVE_BUCKETS
        )
        # Export each outcome from zero, or Prometheus's `rate` would miss its first move.
        for outcome in (MoveOutcome.MOVED, MoveOutcome.REFUSED, MoveOutcome.ROLLED_BACK):
            self._moves.labels(outcome)

    def count(self, move: MoveInfo) -> None:
        if move.mode == RESTORE_MODE:
            return
        self._moves.labels(move.outcome).inc()
        self._sent.inc(move.bytes_sent)
        if move.outcome is MoveOutcome.MOVED and move.freeze_seconds is not None and move.total_seconds is not None:
            self._freezes.observe(move.freeze_seconds)
            self._durations.observe(move.total_seconds)
