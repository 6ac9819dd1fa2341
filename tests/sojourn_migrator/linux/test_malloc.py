import subprocess
import sys

from sojourn.text import KIB, MIB

PREAMBLE = """
import gc, threading
from sojourn_migrator.linux import malloc

def kib():
    return int(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0])
"""


def printed_sizes(program):
    done = subprocess.run([sys.executable, "-c", PREAMBLE + program], capture_output=True, text=True, check=True)
    return [int(figure) * KIB for figure in done.stdout.split()]


def test_cycles_that_lie_below_live_memory_go_back_to_the_kernel():
    start, full, after = printed_sizes("""
print(kib())
cycles = [[b"x" * 20_000] for _ in range(2000)]
for cycle in cycles:
    cycle.append(cycle)
on_top = [b"x" * 20_000 for _ in range(20)]
gc.collect()
del cycles, cycle
print(kib())
malloc.trim()
print(kib())
""")
    assert full - start > 35 * MIB
    assert after - start < 3 * MIB


def test_a_thread_reuses_the_memory_that_another_has_freed():
    start, after = printed_sizes("""
malloc.use_one_arena()
print(kib())
kept, lock, barrier = [], threading.Lock(), threading.Barrier(6)

def work():
    with lock:
        blocks = [b"x" * 20_000 for _ in range(500)]
        kept.append(blocks.pop())
        del blocks
    barrier.wait()

threads = [threading.Thread(target=work) for _ in range(6)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print(kib())
""")
    assert after - start < 20 * MIB
