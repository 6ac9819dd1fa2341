"""Steps of a move that no story of the simulation reaches, or whose outcome it does not look at."""

from sojourn.model.moves import MoveOutcome
from sojourn.model.reasons import Reason
from sojourn.protocol import Verdict, destination, source

EPOCH = 7
TROUBLE = (Reason("failed", "Something went wrong."),)


def test_a_check_goes_no_further():
    state, _ = source.step(source.begin(EPOCH, check_only=True)[0], source.Done(source.Phase.CHECKING))
    assert (state.phase, state.outcome, state.epoch) == (source.Phase.OVER, MoveOutcome.MOVABLE, EPOCH)


def test_a_foreseen_failure_is_a_refusal():
    state, _ = source.step(source.begin(EPOCH)[0], source.Failed(TROUBLE, foreseen=True))
    assert (state.outcome, state.reasons) == (MoveOutcome.REFUSED, TROUBLE)


def test_a_failure_after_the_handover_only_asks_again():
    state = source.State(EPOCH, phase=source.Phase.HANDED_OVER)
    assert source.step(state, source.Failed(TROUBLE)) == (state, (source.Do.PAUSE, source.Do.SEND_GO))


def test_an_abort_after_the_handover_takes_nothing_back():
    state = source.State(EPOCH, phase=source.Phase.HANDED_OVER)
    assert not state.undecided
    assert source.step(state, source.Aborted(TROUBLE[0])) == (state, (source.Do.PAUSE, source.Do.SEND_GO))


def test_go_under_another_epoch_is_declined():
    state, instructions = destination.step(destination.State(EPOCH, destination.Phase.READY), destination.Go(EPOCH + 1))
    assert (state.verdict, instructions) == (Verdict.NEVER_RAN, (destination.Do.JOURNAL, destination.Do.DISCARD))
