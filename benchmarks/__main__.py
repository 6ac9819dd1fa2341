"""python -m benchmarks [NAME...]: runs them, prints a row for each target, and exits 1 if one is missed."""

import importlib
import sys

BENCHMARKS = ("freeze", "balance", "footprint", "answers", "check", "native", "suspend", "overlay", "lockstep")
BENCHMARKS += ("checkpoint", "aftermath", "programs", "wander", "courtesy", "admission", "failover", "scale", "churn")
BENCHMARKS += ("costs", "planning", "workstations", "opportunity", "archives", "backfilling", "owners", "office")
BENCHMARKS += ("packets", "startup", "interrupting", "release", "own_folders", "home_files", "increments", "restart")
BENCHMARKS += ("batch_queue", "accounting", "starts", "shapes", "predictions", "drain", "idle", "density")


def main() -> int:
    names = sys.argv[1:] or BENCHMARKS
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {', '.join(sorted(unknown))}. Choose from {', '.join(BENCHMARKS)}.")
    missed = 0
    for name in names:
        for result in importlib.import_module(f"benchmarks.{name}").run():
            print(result, flush=True)
            missed += not result.met
    return int(missed > 0)


sys.exit(main())
