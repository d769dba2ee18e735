"""A candidate that crashes or gives wrong values is a bug in the compiler. This saves what it takes to see it again."""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path

from tilewright.dsl.errors import Error
from tilewright.runtime.files import write_atomically
from tilewright.schedules.directives import StageDirectives
from tilewright.schedules.file import format_schedule, read_schedules
from tilewright.tuning.problem import Job, Outcome, Parcel
from tilewright.tuning.store import trials_folder
from tilewright.tuning.task import Task
from tilewright.tuning.worker import Worker

_SCRIPT = """\
# Compiles problem.pickle with schedule.toml, and compares the result with the reference.
from tilewright.tuning.reproducer import reproduce

reproduce(__file__, target={target!r}, stage={stage!r})
"""


def write_reproducer(task: Task, stage: str | None, directives: StageDirectives, outcome: Outcome) -> str:
    """Returns the message for the user."""
    schedule = format_schedule(task.program.name, directives)
    folder = trials_folder() / f"bug-{hashlib.sha256((task.match.structure + schedule).encode()).hexdigest()[:10]}"
    files: dict[str, str | bytes] = {
        "reproduce.py": _SCRIPT.format(target=task.target.name, stage=stage),
        "schedule.toml": schedule,
        "problem.pickle": task.parcel.content,
        "message.txt": outcome.message + "\n",
    }
    try:
        for name, content in files.items():
            write_atomically(folder / name, content, durable=False)
        remedy = f"Please report it with this folder, whose reproduce.py shows it again: {folder}"
    except Error as error:
        remedy = f"No reproducer was saved: {error}"
    fault = "gave a wrong result" if outcome.status == "wrong" else "crashed"
    cause = outcome.message.strip().splitlines()[-1]
    return f"compiler bug: a candidate for {task.name} {fault} and was dropped ({cause}). {remedy}"


def reproduce(script: str, target: str, stage: str | None) -> None:
    """In this process, for a debugger's sake. Exits with the fault, if it is still there."""
    folder, worker = Path(script).parent, Worker(target, None)
    job = Job(stage, (read_schedules(folder / "schedule.toml")[0].stages,), seconds=0)
    worker.start(Parcel("", (folder / "problem.pickle").read_bytes()), job)
    worker.compile()
    worker.check()
    (outcome,) = worker.finish()
    if outcome.status != "ok":
        sys.exit(f"{outcome.status}: {outcome.message}")
    print("the result is right")
