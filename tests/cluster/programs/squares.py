"""Sums squares on a pool with a ledger, and notes each packet that runs. The last ones wait for the file squares.go."""

import os
import time

from sojourn.packets import Executor


def square(number):
    while number >= 3 and not os.path.exists("squares.go"):
        time.sleep(0.05)
    with open("squares.ran", "a") as notes:
        print(number, file=notes)
    return number * number


with Executor(1, ledger="squares.ledger") as pool:
    for result in pool.map(square, range(6)):
        print(result, flush=True)
