"""Times one contestant on one workload, in a process of its own: measure.py CONTESTANT WORKLOAD"""

import json
import resource
import statistics
import sys
import time

import contestants
import workloads

LONG = 8.0  # seconds; a peer's run this long is not repeated


def timed(function):
    start = time.perf_counter()
    result = function()
    return result if type(result) is float else time.perf_counter() - start


def main(contestant, workload):
    function = eval(contestant, vars(contestants))(*eval(workload, vars(workloads)))
    if not callable(function):  # a figure that is not a time
        print(json.dumps({"result": function}))
        return
    times = [timed(function)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    if times[0] < LONG or contestant.startswith("our"):  # that was a warm-up, and may have compiled
        times = [timed(function)]
        while sum(times) < 3 and len(times) < 25:
            times.append(timed(function))
    print(json.dumps({"seconds": statistics.median(times), "bytes": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
