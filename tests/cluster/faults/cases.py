"""Which fault can strike at which step of a move. A case's name is all that it takes to play it again."""

import random
from dataclasses import dataclass

MODES = ("stop", "protection", "hashes")  # the last two use pre-copy, with that tracker
# In their order, each with the side that comes to it. docs/faults.md says what has happened by then.
STEPS = {
    "begun": "source",
    "reserved": "destination",
    "built": "destination",
    "prepared": "source",
    "copying": "source",
    "dumping": "source",
    "written": "source",
    "dumped": "source",
    "sending": "source",
    "sent": "source",
    "restoring": "destination",
    "ready": "source",
    "sealed": "source",
    "handed-over": "source",
    "accepted": "destination",
    "resuming": "destination",
    "resumed": "destination",
    "filling": "destination",
    "moved": "source",
    "cleaned": "source",
}
SIDES = ("source", "destination")
DAEMONS = (*(f"{side}-{role}" for side in SIDES for role in ("migrator", "monitor")), "balancer")
# Repaired at once; when `migrate` has given its answer; or when every deadline of a move has passed.
OUTAGES = {"brief": 65, "long": 30, "longest": 5}


def steps(first="begun", last="cleaned"):
    names = list(STEPS)
    return names[names.index(first) : names.index(last) + 1]


# Each with the steps at which there is something for it to hit.
FAULTS = {
    **{f"{harm}-{daemon}": steps() for harm in ("kill", "stop") for daemon in DAEMONS},
    **{f"{harm}-{side}": steps() for harm in ("crash", "cut", "deafen", "fill") for side in SIDES},
    "kill-source-criu": steps("prepared", "moved"),
    "kill-destination-criu": steps("built", "resuming"),
    "corrupt-source": steps("dumped", "moved"),
    "corrupt-destination": steps("sending", "resuming"),
    "interrupt-migrate": steps(),
}


@dataclass(frozen=True)
class Case:
    mode: str
    step: str
    fault: str
    outage: str = "brief"
    seed: int = 0  # chooses the byte to corrupt

    def __post_init__(self):
        if self.mode not in MODES or self.outage not in OUTAGES or not can_be(self.mode, self.step, self.fault):
            raise ValueError(f"There is no case {self}.")

    def __str__(self):
        return f"{self.mode}/{self.step}/{self.fault}/{self.outage}/{self.seed}"

    @classmethod
    def named(cls, name):
        parts = name.split("/")
        return cls(*parts[:4], *map(int, parts[4:]))

    @property
    def harm(self):
        return self.fault.partition("-")[0]

    @property
    def victim(self):
        return self.fault.partition("-")[2]

    def between(self, first="begun", last="cleaned"):
        return self.step in steps(first, last)


def can_be(mode, step, fault):
    return step in FAULTS.get(fault, ()) and (mode, step) != ("stop", "copying")


MATRIX = [(mode, step, fault) for mode in MODES for step in STEPS for fault in FAULTS if can_be(mode, step, fault)]


def drawn(seed, count):
    """The matrix in a random order, as often as it takes."""
    dice, cases = random.Random(seed), []
    while len(cases) < count:
        for cell in dice.sample(MATRIX, len(MATRIX)):
            (outage,) = dice.choices(list(OUTAGES), list(OUTAGES.values()))
            cases.append(Case(*cell, outage, dice.randrange(10_000)))
    return cases[:count]
