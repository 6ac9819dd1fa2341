"""Plays one seed after another until so many moves have been tried, or tells one seed's story."""

import argparse
import itertools
import sys
from collections import Counter

from tests.simulation.judge import Violation
from tests.simulation.world import World


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--moves", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--seed", type=int, help="replay this one, and print each thing that happens")
    options = parser.parse_args()
    if options.seed is not None:
        World(options.seed, print).play()
        return
    moves, seen = 0, Counter()
    for seed in itertools.count(options.first):
        world = World(seed).play()
        moves, seen = moves + world.moves, seen + world.seen
        if moves >= options.moves:
            break
    for what, count in sorted((" ".join(map(str, what)), count) for what, count in seen.items()):
        print(f"{count:8} {what}")
    print(f"Every promise held through {moves} moves, with the seeds {options.first} to {seed}.")


try:
    main()
except Violation as violation:
    sys.exit(str(violation))
