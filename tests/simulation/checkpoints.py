"""Carries out the product's steps of a checkpoint, as `checkpoint/save.py` and `job_checkpoints.py` do."""

from contextlib import suppress

from sojourn.errors import SojournError
from sojourn.model.tasks import Checkpoint
from sojourn_migrator.lifecycle import checkpoint
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.lifecycle.checkpoint import Do, Phase
from sojourn_migrator.tasks.record import TaskRecord
from tests.simulation.keeper import Pod


async def save(migrator, task, stop):
    if task.hindered:
        return
    world, tasks, operation, image, kept = migrator.world, migrator.tasks, task.begin_operation(), None, None

    async def carry_out(instruction):
        nonlocal image, kept
        match instruction:
            case Do.PRECOPY:
                await tasks.call(task, Pod.prepare_dump)
            case Do.FREEZE:
                image = await tasks.call(task, Pod.dump)
            case Do.WRITE:
                await migrator.sleep(0.5, 15, operation.interrupted)
                return checkpoint.Decided(stop)
            case Do.COMMIT:
                await tasks.call(task, Pod.commit)
            case Do.RESUME if not operation.ended.is_set:
                with suppress(SojournError):
                    if not task.state.is_inactive:
                        await tasks.call(task, Pod.roll_back)
                task.end_operation()
            case Do.STORE:
                world.checkpoints[number := world.number()] = image
                hosts = (migrator.name, world.random.choice(world.hosts))
                kept = lifecycle.CheckpointKept(Checkpoint(number, migrator.machine.wall_time(), 0, "", hosts), stop)
            case Do.JOURNAL_STOP:
                state = None
                while state is not task.state:
                    state = task.state
                    await task.entry.write(TaskRecord.of(lifecycle.step(state, kept)[0]), "stop")
            case Do.RECORD:
                await tasks.apply(task, kept)
                world.seen["checkpoint", stop] += 1
        return None

    phase, instructions = checkpoint.FIRST
    while phase is not Phase.OVER:
        operation.committed, event = not phase.undecided, None
        try:
            for instruction in instructions:
                event = await carry_out(instruction)
        except SojournError:
            event = checkpoint.Failed()
        if operation.aborted:
            world.seen["checkpoint", operation.aborted.code] += 1
            event = checkpoint.Failed()
        phase, instructions = checkpoint.step(phase, event or checkpoint.PhaseDone())
    for instruction in instructions:
        await carry_out(instruction)
    task.idle.set()
    tasks.changed.set()


async def preempt(migrator, task, ending):
    """Checkpoint and stop a task on Sojourn's own account. `ending` is the event that follows the attempt."""
    await migrator.tasks.apply(task, lifecycle.PreemptionBegan())
    await save(migrator, task, stop=True)
    await migrator.tasks.apply(task, ending)
