"""Timing, and the record of one comparison with a peer."""

import subprocess
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    work: str
    peer: str
    our_seconds: float
    peer_seconds: float
    target: float | None = None  # the least ratio that we aim for

    @property
    def ratio(self):
        return self.peer_seconds / self.our_seconds

    def row(self):
        verdict = "" if self.target is None else "met" if self.ratio >= self.target else "MISSED"
        target = "" if self.target is None else f"{self.target:.3g}x"
        return (
            f"| {self.work} | {self.peer} | {duration(self.our_seconds)} | "
            f"{duration(self.peer_seconds)} | {self.ratio:.3g}x | {target} {verdict} |"
        )


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def timed(call, seconds=1.5):
    """The best warm time of `call` and its result. A call slower than `seconds` runs twice."""
    result = call()
    best, stop = float("inf"), time.perf_counter() + seconds
    while best == float("inf") or time.perf_counter() < stop:
        del result
        start = time.perf_counter()
        result = call()
        best = min(best, time.perf_counter() - start)
    return best, result


def timed_once(call):
    """For peers that take many seconds and have nothing to warm up."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def timed_on_gpu(call, seconds=1.0):
    """As `timed`, waiting for the GPU after each call."""
    import cupy

    def finished():
        result = call()
        cupy.cuda.Device().synchronize()
        return result

    return timed(finished, seconds)


def run_program(*arguments):
    subprocess.run([str(one) for one in arguments], check=True, capture_output=True)
