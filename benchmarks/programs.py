"""Real programs, each moved three times in mid-run."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.harness import Result, a_testbed
from sojourn.text import format_size

_NUMPY = """if True:
    import numpy
    matrix, vector = numpy.random.default_rng(1).random((8000, 8000)), numpy.ones(8000)
    print("ready", flush=True)
    while True:
        vector = matrix @ vector
        vector /= vector.max()
"""
JAVA = """public class Cache {
    public static void main(String[] arguments) {
        var dice = new java.util.Random(1);
        var cache = new java.util.HashMap<Integer, byte[]>();
        for (long turn = 0; ; turn++) {
            byte[] value = new byte[1000];
            dice.nextBytes(value);
            cache.put(turn < 300_000 ? (int) turn : dice.nextInt(300_000), value);
            if (turn == 600_000) System.out.println("ready");
        }
    }
}"""
PROGRAMS = {
    "NumPy": ("env", "OPENBLAS_NUM_THREADS=1", "python3", "-c", _NUMPY),
    "a JVM": ("java", "-Xmx1g", "Cache.java"),
    "xz -9": ("sh", "-c", "(sleep 20; echo ready) & base64 /dev/urandom | xz -9 >/dev/null"),
}


def run() -> Iterator[Result]:
    with a_testbed(hosts=2) as lab:
        (lab.shared / "Cache.java").write_text(JAVA)
        for name, command in PROGRAMS.items():
            job, moves = lab.start(*command), []
            lab.await_output(job, "ready")
            for host in ("h2", "h1", "h2"):
                time.sleep(3)
                moves.append(lab.ask("h1", "migrate", job, host))
            size = format_size(lab.show(job)["memory_bytes"])
            lab.sh("h1", "sojourn", "cancel", "--now", job)
            detail = "; ".join(
                f"{one['mode']} {one['freeze_seconds']:.3f} s, predicted {one['predicted_freeze_seconds']:.3f} s, "
                f"{format_size(one['bytes_sent'])} in {one['total_seconds']:.1f} s"
                for one in moves
            )
            freeze_ms = 1000 * statistics.median(one["freeze_seconds"] for one in moves)
            yield Result(f"the freeze of {name}, with {size}", freeze_ms, None, " ms", detail)
