"""Run many random programs, each in a process that may crash, and print a reproducer for every fault."""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import random
import re
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from tests.fuzz.case import Invalid, check, draw_op, draw_schedule
from tests.fuzz.shrink import shrink
from tilewright.schedules.directives import DIRECTIVES, Split

COMPILE_SECONDS, RUN_SECONDS = 20, 60  # of processor time; each has its own signal, which ends the process
RIGHT, SLOW = "compiled and right", f"not compiled in {COMPILE_SECONDS} s"
ENDINGS = {-signal.SIGVTALRM: SLOW, -signal.SIGPROF: "no answer"}


def serve(pipe):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(50_000)  # saves a twentieth of the time
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_VIRTUAL, COMPILE_SECONDS)
        signal.setitimer(signal.ITIMER_PROF, RUN_SECONDS)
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
            outcome, result = self.pipe.recv()
            # A GPU's context does not recover.
            if outcome.startswith("Error") and re.search("(OpenCL|CUDA) device", result):
                self.process.kill()
                self.process = None
            return outcome, result
        self.process.join()
        status, self.process = self.process.exitcode, None
        return ENDINGS.get(status, "crash"), f"exit status {status}"


def directive_names(directives):
    for each in [each for listed in directives.values() for each in listed]:
        name = next(name for name, kind in DIRECTIVES.items() if type(each) is kind)
        yield (
            f"split ({each.tail})" if isinstance(each, Split) else name + " (4 warps)" * (getattr(each, "warps", 1) > 1)
        )


def judge(case):
    return check(case, on_compiled=lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 0))


def unscheduled(number, options):
    draws = random.Random(number)
    while True:
        case = draw_op(
            draws, draws.choice(options.target), options.large, options.precision, options.products, options.hopper
        )
        if re.search(options.using, case.source):
            return draws, case


def draw(number, options):
    return draw_schedule(*unscheduled(number, options), options.products)


class Campaign:
    """Programs are numbered, and a number always stands for the same program."""

    def __init__(self, options):
        self.options, self.seen, self.faults = options, Counter(), Counter()
        self.numbers = itertools.count(options.seed * 10**6 + 1)
        self.deadline = time.monotonic() + options.seconds
        self.lock = threading.Lock()

    def work(self):
        worker, options = Worker(), self.options
        while self.seen[RIGHT] < options.programs and self.faults.total() < options.faults:
            if time.monotonic() > self.deadline:
                break
            number = next(self.numbers)
            outcome, result = worker.run(draw, number, options)
            case = result if outcome == "passed" else unscheduled(number, options)[1]
            if outcome == "passed":
                outcome, result = worker.run(judge, case)
            if outcome == "passed":
                self.count(case, *result)
            elif outcome in ("invalid", SLOW):
                with self.lock:
                    self.seen[outcome.replace("invalid", "not a legal op")] += 1
                    print(f"# Program {number} was {SLOW}\n" * (outcome == SLOW), end="", flush=True)
            else:
                self.report(worker, number, case, outcome, result)

    def count(self, case, directives, refused):
        names = [RIGHT, f"target {case.target}", f"scheduler {case.scheduler}"]
        names += ["both refused the data"] * refused + ["views"] * case.views + ["symbolic"] * bool(case.sizes)
        names += [f"uses {word}" for word in ("tw.scan", "tw.reduce", "tw.scatter") if word in case.source]
        with self.lock:
            self.seen.update(names + [f"directive {name}" for name in set(directive_names(directives))])
            if self.seen[RIGHT] % 500 == 0:
                print(f"# {self.seen[RIGHT]} right, {self.faults.total()} faults", flush=True)

    def report(self, worker, number, case, kind, details):
        attempts = 0 if kind == "no answer" else self.options.shrink // (4 if kind == "crash" else 1)
        comment = "".join(f"# {line}\n" for line in details.splitlines())
        try:
            case = shrink(case, lambda smaller: worker.run(judge, smaller)[0] == kind, attempts)
        finally:  # a bug in shrinking must not hide the fault
            with self.lock:
                self.faults[kind] += 1
                print(f"# Program {number}: {kind}\n{comment}{case.reproducer()}", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000, help="how many must compile and be right")
    parser.add_argument("--target", nargs="+", default=["cpu"], help="each program takes one of these")
    parser.add_argument("--large", action="store_true", help="image-sized extents and long reductions")
    parser.add_argument("--products", action="store_true", help="matrix products, convolutions and attention, for GPUs")
    parser.add_argument("--hopper", action="store_true", help="with --products: a slow stand-in for such a card")
    parser.add_argument("--using", default="", help="only programs whose source matches this regular expression")
    parser.add_argument("--precision", choices=("exact", "fast"), default="exact", help="fast: mostly sliding windows")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="programs at once")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--faults", type=int, default=20, help="stop after this many")
    parser.add_argument("--shrink", type=int, default=60, help="attempts at making each failing program smaller")
    campaign = Campaign(parser.parse_args())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start out ignoring it
    with ThreadPoolExecutor(campaign.options.jobs) as pool:
        jobs = [pool.submit(campaign.work) for _ in range(campaign.options.jobs)]
        with contextlib.suppress(KeyboardInterrupt):
            wait(jobs)
        campaign.deadline = 0
    for name, count in sorted(campaign.seen.items()) + [(f"FAULT {k}", n) for k, n in campaign.faults.items()]:
        print(f"{count:7} {name}")
    for job in jobs:
        job.result()
    sys.exit(bool(campaign.faults))
