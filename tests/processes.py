"""Forked children, and threads that are caught in the middle of something."""

import contextlib
import multiprocessing
import threading
import warnings


def in_child(function):
    """What `function` returns in a forked child. One that hangs fails the test."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking with threads
        child.start()
    sender.close()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@contextlib.contextmanager
def while_another_thread_pauses_in(work):
    """Run `work(pause)` in a thread, where `pause()` returns only after the body of the `with`."""
    paused, resumed = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=[lambda: paused.set() or resumed.wait()])
    thread.start()
    try:
        assert paused.wait(60)
        yield
    finally:
        resumed.set()
        thread.join()


def while_another_thread_holds(lock):
    def hold(pause):
        with lock:
            pause()

    return while_another_thread_pauses_in(hold)
