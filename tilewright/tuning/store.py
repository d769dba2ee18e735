"""Every trial, written to SQLite as it ends, so that a later run carries on from it."""

from __future__ import annotations

import contextlib
import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tilewright.runtime.cache import cache_dir
from tilewright.schedules.file import Pick
from tilewright.tuning.problem import Outcome

_MOST_TRIALS = 200_000  # about 60 MB; the oldest make room
_BUSY_SECONDS = 10
_SCHEMA = """
CREATE TABLE IF NOT EXISTS trials (
    id INTEGER PRIMARY KEY, subject TEXT NOT NULL, sketch TEXT NOT NULL, choices TEXT NOT NULL,
    status TEXT NOT NULL, seconds REAL NOT NULL, message TEXT NOT NULL, ended REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS by_subject ON trials (subject);
"""


def trials_folder() -> Path:
    return cache_dir() / "trials"


def database_path() -> Path:
    """The name holds the version of the schema, so that two releases can share a cache."""
    return trials_folder() / "trials-1.sqlite"


class Store:
    """If the database cannot be used, `note` is told once and tuning goes on without it."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._database: sqlite3.Connection | None = None
        with self._optional():
            trials_folder().mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(database_path(), timeout=_BUSY_SECONDS, isolation_level=None)
            self._database.executescript(_SCHEMA)
            self._database.execute("DELETE FROM trials WHERE id <= (SELECT max(id) FROM trials) - ?", [_MOST_TRIALS])

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self.close()
            self._note(
                f"trials are not being stored in {database_path()}: {error}. Try `tilewright cache clear trials`"
            )

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def add(self, subject: str, pick: Pick, outcome: Outcome) -> None:
        row = subject, pick.sketch, json.dumps(pick.choices), outcome.status, outcome.seconds, outcome.message[-300:]
        with self._optional():
            if self._database:
                self._database.execute("INSERT INTO trials VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (*row, time.time()))

    def trials(self, subject: str) -> list[tuple[Pick, Outcome]]:
        query = "SELECT sketch, choices, status, seconds, message FROM trials WHERE subject = ? ORDER BY id"
        with self._optional():
            rows = self._database.execute(query, [subject]).fetchall() if self._database else []
            return [(Pick(sketch, json.loads(choices)), Outcome(*rest)) for sketch, choices, *rest in rows]
        return []
