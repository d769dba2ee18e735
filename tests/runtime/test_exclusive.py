"""Ctrl-C and forks in the middle of a compile."""

import gc
import signal
import sys
import threading

import numpy as np
import pytest

import tilewright as tw
from tests.processes import in_child
from tilewright.runtime import support
from tilewright.runtime.exclusive import exclusive

X = np.ones(3, np.float32)


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_waits_for_the_end_of_the_outermost_section(ctrl_c):
    steps = []
    with pytest.raises(KeyboardInterrupt), exclusive():
        with exclusive():
            ctrl_c()
        steps.append("finished")
    assert steps == ["finished"] and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_no_finaliser_runs_in_python_where_ctrl_c_could_reach_it(ctrl_c, monkeypatch, tmp_path):
    def work(step):
        kernel = tw.compile(tw.op(lambda x: x + step), X)
        kernel(X), kernel.source("asm"), kernel.save(tmp_path / "k.twk")
        del kernel
        gc.collect()

    def watch(frame, event, argument):
        if event == "call" and (frame.f_code.co_name == "__del__" or frame.f_globals["__name__"] == "weakref"):
            exposed.append(signal.getsignal(signal.SIGINT) is signal.default_int_handler and frame.f_code)

    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    exposed = []
    work(1)  # for the imports
    sys.setprofile(watch)
    try:
        work(2)
    finally:
        sys.setprofile(None)
    assert exposed and not any(exposed), exposed


def test_a_fork_waits_for_a_thread_that_is_loading_the_pool(monkeypatch):
    inside, load = threading.Event(), support._support

    def slow_load():
        inside.set()
        threading.Event().wait(0.1)
        return load()

    kernel = tw.compile(tw.ops.relu, X)
    monkeypatch.setattr(support, "_support", slow_load)
    thread = threading.Thread(target=support.support)
    thread.start()
    inside.wait()
    assert in_child(lambda: kernel(-X).tolist()) == [0, 0, 0]
    thread.join()
