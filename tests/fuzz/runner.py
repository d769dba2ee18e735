"""Run many random programs, each in a process that may crash, and print a reproducer for every fault."""

import argparse
import contextlib
import multiprocessing
import random
import re
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.fuzz.case import Invalid, check, draw_op, draw_schedule
from tests.fuzz.shrink import shrink
from tilewright.schedules.directives import DIRECTIVES, Split

PATIENCE = 30  # seconds of processor time for one program


def serve(pipe):
    while True:
        function, arguments = pipe.recv()
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)  # which ends the process
        try:
            pipe.send(("passed", function(*arguments)))
        except Invalid as error:
            pipe.send(("invalid", str(error)))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            start = re.sub(r"'.*?'|\d+", "_", str(error)).split(":")[0][:50]
            kind = f"{type(error).__name__} in {Path(frame.filename).name}:{frame.name} {start}"
            pipe.send((kind, "".join(traceback.format_exception(error, limit=-4))))


class Worker:
    def __init__(self):
        self.process = None

    def run(self, function, *arguments):
        """The outcome, which is "passed", "invalid" or a kind of fault; and the result or the details."""
        if self.process is None:
            self.pipe, theirs = multiprocessing.Pipe()
            self.process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send((function, arguments))
        with contextlib.suppress(EOFError, ConnectionError):
            return self.pipe.recv()
        self.process.join()
        status, self.process = self.process.exitcode, None
        return "no answer" if status == -signal.SIGPROF else "crash", f"exit status {status}"


def directive_names(directives):
    for each in [each for listed in directives.values() for each in listed]:
        name = next(name for name, kind in DIRECTIVES.items() if type(each) is kind)
        yield f"split ({each.tail})" if isinstance(each, Split) else name


def fuzz(options, seen, faults):
    worker = Worker()
    number, deadline = options.seed * 10**6, time.monotonic() + options.seconds
    while seen["compiled and right"] < options.programs and time.monotonic() < deadline:
        number += 1
        draws = random.Random(number)
        case = draw_op(draws, draws.choice(options.target))
        outcome, result = worker.run(draw_schedule, draws, case)
        if outcome == "passed":
            case = result
            outcome, result = worker.run(check, case)
        if outcome == "passed":
            directives, refused = result
            seen.update(["compiled and right", f"target {case.target}", f"scheduler {case.scheduler}"])
            seen.update(["both refused the data"] * refused + ["views"] * case.views + ["symbolic"] * bool(case.sizes))
            seen.update(f"directive {name}" for name in set(directive_names(directives)))
        elif outcome == "invalid":
            seen["not a legal op"] += 1
        else:
            faults[outcome] += 1
            attempts = 0 if outcome == "no answer" else options.shrink // (4 if outcome == "crash" else 1)
            case = shrink(case, lambda smaller, kind=outcome: worker.run(check, smaller)[0] == kind, attempts)
            comment = "".join(f"# {line}\n" for line in result.splitlines())
            print(f"# Program {number}: {outcome}\n{comment}{case.reproducer()}", flush=True)
            if faults.total() >= options.faults:
                break


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000, help="how many must compile and be right")
    parser.add_argument("--target", nargs="+", default=["cpu"], help="each program takes one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--faults", type=int, default=20, help="stop after this many")
    parser.add_argument("--shrink", type=int, default=60, help="attempts at making each failing program smaller")
    seen, faults = Counter(), Counter()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start out ignoring it
    with contextlib.suppress(KeyboardInterrupt):
        fuzz(parser.parse_args(), seen, faults)
    for name, count in sorted(seen.items()) + [(f"FAULT {kind}", count) for kind, count in faults.items()]:
        print(f"{count:7} {name}")
    sys.exit(bool(faults))
