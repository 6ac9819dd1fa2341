"""The state machines of a task on one host: its life cycle, its checkpoints, and the fencing of its stale copies.

Like the move protocol in `sojourn.protocol`, each is a pure `step(state, event)` that returns the next state and the
instructions to carry out, in order. The migrator and the simulation run the same functions.
"""
