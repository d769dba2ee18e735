import contextlib
import ctypes
import importlib.util
import itertools
import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.support import ROOT, need
from tilewright.compiler import compile_program, graph_of, tunable
from tilewright.declare import program_of
from tilewright.dsl import fingerprint
from tilewright.dsl.reference import evaluate, evaluate_with_tolerances
from tilewright.runtime.kernel import artifact_of
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup
from tilewright.schedules.directives import Split
from tilewright.schedules.file import Entry, Pick, read_schedules
from tilewright.schedules.update import write_entry
from tilewright.tuning import station, store
from tilewright.tuning.api import Options, tune_workloads
from tilewright.tuning.exam import Exam
from tilewright.tuning.isolate import interface_of, isolate
from tilewright.tuning.measure import in_turns
from tilewright.tuning.problem import DROPPED, Job, Outcome, Problem, pack_problem, unpack_problem
from tilewright.tuning.report import byte_count, operation_count
from tilewright.tuning.reproducer import write_reproducer
from tilewright.tuning.result import result_of
from tilewright.tuning.search import Search
from tilewright.tuning.task import Task, Trial, Workload
from tilewright.tuning.turns import Turn
from tilewright.tuning.worker import Worker, _answer

CPU = resolve_target("cpu")
MATMUL = ["matmul", "--arg", "a=96x80", "--const", "b=80x112"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Also for the lock files, so that tests which run side by side do not wait for each other."""
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@tw.op
def window_sum(x):
    return tw.compute(x.shape[0] - 1, lambda i: x[i] + x[i + 1])


@tw.op
def smoothed_prefixes(x, lengths):
    smooth = tw.scan(x.shape, lambda prev, i, t: prev[i] / 2 + x[i, t])
    return tw.compute(lengths.shape, lambda i: tw.sum(lambda r: smooth[i, r], lengths[i]))


@tw.op
def network(x, first, second):
    x = tw.ops.matmul(tw.ops.matmul(x, first), first)
    return tw.ops.softmax(tw.ops.matmul(x, second))


def network_program():
    random = np.random.default_rng(0)
    weights = [tw.const(random.standard_normal((48, n), np.float32) / 7) for n in (48, 80)]
    return program_of(network, tw.spec((64, 48)), *weights)


def task_of(program, output=None):
    return Task(Workload(program), CPU, "exact", None, output, seed=0)


def test_a_compile_that_is_dropped_inside_ctypes_is_no_crash():
    class Argument:
        @property
        def _as_parameter_(self):
            signal.raise_signal(signal.SIGUSR1)

    class Interrupted:
        def compile(self):
            with pytest.raises(ctypes.ArgumentError):
                ctypes.CDLL(None).abs(Argument())

    before = signal.getsignal(signal.SIGUSR1)
    try:
        assert _answer(Interrupted(), "compile", ()) == DROPPED
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_search_starts_from_the_nearest_tuned_shape(tmp_path):
    def matmul(rows):
        return program_of(tw.ops.matmul, tw.spec((rows, 64)), tw.spec((64, 64)))

    (unit,) = task_of(matmul(100)).units
    _, near, far = (unit.search.propose().pick for _ in range(3))
    for rows, pick in (5000, far), (110, near):
        match = lookup.match_of(matmul(rows), CPU, "exact")
        write_entry(tmp_path / "s.toml", Entry("matmul", {}, match, 1.0, {unit.name: pick}))
    search = Task(Workload(matmul(100)), CPU, "exact", None, tmp_path / "s.toml", seed=1).units[0].search
    assert [search.propose().pick for _ in range(3)] == [search.default, near, far]


def test_a_problem_survives_the_journey_to_a_worker():
    @tw.op
    def chain(x):
        for _ in range(300):
            x = window_sum(x)
        return tw.ops.softmax(x)

    for program in program_of(chain, tw.spec("n")), network_program():
        copy = unpack_problem(pack_problem(Problem(program, "exact", {}, {}, ()))).program
        assert fingerprint.contents(copy) == fingerprint.contents(program)


def test_stages_that_do_the_same_work_share_a_search():
    task = task_of(network_program())
    assert sorted(len(unit.members) for unit in task.units)[-2:] == [1, 2]


def test_isolated_stages_add_up_to_the_whole():
    @tw.op
    def down_and_up(x, w):
        pooled = tw.ops.max_pool2d(tw.ops.conv2d(x, w, padding=1, activation="relu"), kernel=2)
        return tw.ops.deconv2d(tw.ops.conv2d(pooled, w, padding=1), w, stride=2)

    random = np.random.default_rng(1)
    x, w = (random.standard_normal(shape, np.float32) / 4 for shape in [(1, 16, 8, 8), (16, 16, 3, 3)])
    task, values = task_of(program_of(down_and_up, x, tw.const(w))), {"x": x}
    graph, roots = graph_of(task.program, task.target, {}), task.problem.roots
    for root in roots:
        part = isolate(graph, root, roots)
        inputs = [values[array.name] for array in part.inputs]
        (values[root],), _ = evaluate_with_tolerances(interface_of(part, task.program), inputs, {}, stages=part.stages)
    assert len(roots) > 2 and "x" not in [array.name for array in part.inputs]
    np.testing.assert_allclose(values["out"], evaluate(task.program, [x], {})[0], atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_output_that_a_good_candidate_left_does_not_cover_for_the_next(dtype):
    from tests.tuning.faulty_worker import SkipsLastOutput

    program = program_of(window_sum, tw.spec(14, dtype))
    exam = Exam(
        program,
        Problem(program, "exact", {}, {"x": np.arange(14, dtype=dtype)}, ()),
        None,
        lambda: compile_program(program, CPU, {}, "test"),
    )
    good = compile_program(program, CPU, {}, "test")
    assert exam.mistake(good) is None
    assert "instead of 25" in exam.mistake(SkipsLastOutput(artifact_of(good)))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("max_unpool2d", {"kernel": 2}),
        ("max_pool2d_backward", {"kernel": 3, "stride": 2, "padding": 1, "input_size": (6, 6), "layout": "NHWC"}),
        ("unpool2d", {"kernel": 2}),
    ],
)
def test_made_up_indices_are_varied_and_ones_that_the_op_accepts(op, attributes):
    shape = "n", 3, 3, 3
    program = program_of(getattr(tw.ops, op), tw.spec(shape), tw.spec(shape, "int32"), **attributes)
    exam = Exam(
        program, Problem(program, "exact", {"n": 2}, {}, ()), None, lambda: compile_program(program, CPU, {}, "test")
    )
    assert exam.mistake(compile_program(program, CPU, {}, "test")) is None
    assert not np.array_equal(*exam._inputs[1])


def test_only_a_clear_win_in_the_play_off_replaces_what_the_user_had():
    task = task_of(program_of(window_sum, tw.spec(64)))
    had = Trial({"out": ()}, {}, Outcome("ok", 1.0), "schedule file")
    task.incumbents.append(had)

    def winner(*outcomes):
        return result_of(task, "", [had, *(Trial({}, {}, outcome) for outcome in outcomes)]).winner

    assert winner(Outcome("ok", 1.1), Outcome("ok", 0.998), Outcome("wrong", 0.1)) is had
    assert winner(Outcome("ok", 0.9), Outcome("ok", 0.8)).outcome.seconds == 0.8
    task.keep(Trial({}, {}, Outcome("ok", 0.5)))
    assert result_of(task, "", []).winner is had


def test_the_winner_of_a_heat_outlasts_luckier_trials():
    task = task_of(program_of(window_sum, tw.spec(64)))

    def trial(number, seconds):
        return Trial({"out": (Split("i", number),)}, {}, Outcome("ok", seconds, kernel=b"code"))

    for number in range(1, 31):
        assert not task.next_heat()
        task.keep(trial(number, 1 + number / 100))
    entrants = task.next_heat()
    assert [each.outcome.seconds for each in entrants] == [1.01, 1.02, 1.03, 1.04] and not task.next_heat()
    outcomes = Outcome("ok", 1.3), Outcome("wrong"), Outcome("ok", 1.2), Outcome("ok", 1.1)
    task.end_heat(entrants, [each._replace(outcome=new) for each, new in zip(entrants, outcomes, strict=True)])
    for number in range(31, 41):
        task.keep(trial(number, number / 100))
    assert [each.directives["out"][0].by for each in task.challengers()] == [4, 3, 31, 32, 33, 34]


@pytest.mark.parametrize(
    ("times", "score", "rounds"),
    [([2.0] * 99, 2.0, 1), ([1.1] * 99, 1.1, 3), ([1.0] * 99, 1.0, 16), ([0.5] * 16 + [1.0] * 99, 1.0, 32)],
    ids=["hopeless", "behind", "level", "lucky"],
)
def test_a_candidate_is_timed_for_as_long_as_it_may_win(times, score, rounds):
    worker, clock = Worker("cpu", None), iter(times)
    worker._job, worker._subject = Job(None, (), seconds=60, to_beat=1.0), mock.Mock(yardstick=None)
    watch = mock.Mock(samples=mock.Mock(side_effect=lambda seconds: [next(clock)]))
    assert worker._score(watch) == (pytest.approx(score), None) and watch.samples.call_count == rounds


def test_a_timing_runs_alone():
    inside, seen = [], []

    def visit(alone):
        for _ in range(10):
            with Turn(CPU, alone=alone, give_up=lambda: False):
                inside.append(alone)
                time.sleep(0.002)
                seen.append(list(inside))
                inside.remove(alone)

    threads = [threading.Thread(target=visit, args=(alone,)) for alone in (True, True, False, False)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(seen) == 40 and all(company == [True] for company in seen if True in company)


def test_those_who_share_are_asked_to_make_way_for_a_timing():
    timed = threading.Event()

    def time_alone():
        with Turn(CPU, alone=True, give_up=lambda: False):
            timed.set()

    with Turn(CPU, alone=False, give_up=lambda: False) as shared:
        assert not shared.is_wanted()
        threading.Thread(target=time_alone).start()
        wait_for(shared.is_wanted)
        assert not timed.is_set()
        shared.queue_again()
        assert timed.is_set() and not shared.is_wanted()


def test_times_are_scaled_to_one_pace_of_the_machine():
    (unit,) = task_of(program_of(window_sum, tw.spec(100_000))).units
    default, other = unit.search.propose(), unit.search.propose()
    assert unit.job(default.directives).yardstick is None
    assert unit.scaled(other.pick, Outcome("ok", 3.0, beside=4.0)).seconds == 3
    slow_spell = unit.scaled(default.pick, Outcome("ok", 8.0))
    unit.record(default.pick, slow_spell)
    assert slow_spell.seconds == 4 and unit.job(other.directives).yardstick == (default.directives, 4)
    unit.record(other.pick, Outcome("ok", 3.0))
    assert unit.job({}).yardstick == (default.directives, 4)
    unit.record(other.pick, Outcome("ok", 1.5))
    assert unit.job({}).yardstick == (other.directives, 1.5)


def test_a_damaged_trial_store_is_reported_and_done_without():
    notes, pick = [], Pick("tile", {"rows": 6, "order": "ij"})
    with contextlib.closing(store.Store(notes.append)) as trials:
        trials.add("a", pick, Outcome("timeout"))
        assert (trials.trials("a"), trials.trials("b"), notes) == ([(pick, Outcome("timeout"))], [], [])
    store.database_path().write_bytes(b"junk" * 999)
    trials = store.Store(notes.append)
    trials.add("a", pick, Outcome("ok", 1.0))
    assert trials.trials("a") == [] and len(notes) == 1 and "cache clear trials" in notes[0]


def test_work_is_counted_from_the_definition():
    program = program_of(tw.ops.matmul, tw.spec(("m", 5)), tw.spec((5, 7)))
    assert (operation_count(program, {"m": 3}), byte_count(program, {"m": 3})) == (2 * 3 * 5 * 7, 4 * (15 + 35 + 21))
    assert operation_count(program_of(smoothed_prefixes, tw.spec((3, 5)), tw.spec((3,), "int32")), {}) < 60


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budget": 0}, "positive number of seconds"),
        ({"budget": "1m"}, "positive number of seconds"),
        ({"options": {"ouput": "a"}}, "Did you mean 'output'"),
        ({"options": {"output": "."}}, "it is a folder"),
        ({"options": {"output": __file__}}, "not valid TOML"),
        ({"sizes": None}, "typical value for n"),
        ({"sizes": {"N": 3}}, "there is no size 'N'"),
        ({"sizes": {"n": 0}}, "positive whole number"),
        ({"target": "aarch64-android"}, "cannot time code for"),
        ({"schedule": tw.Schedule().parallel("j")}, "test_tuning.py.*'j'"),
    ],
)
def test_mistakes_are_refused(keywords, message):
    with pytest.raises(tw.Error, match=message):
        tw.tune(window_sum, tw.spec("n"), **{"budget": 60, "sizes": {"n": 9}, **keywords})


def few_candidates(monkeypatch, count):
    """Ends each search by its number of trials, whatever the speed of the machine."""
    propose = Search.propose

    def limited(search, **keywords):
        return propose(search, hurry=True) if len(search._built) < count else None

    monkeypatch.setattr(Search, "propose", limited)
    monkeypatch.setattr("tilewright.tuning.session._PLAY_OFF_MOST", 0.2)


def test_a_tuned_closure_is_right_and_compile_finds_it(monkeypatch, tmp_path, target):
    few_candidates(monkeypatch, 3)
    offset = 3

    def body(a, b):
        return tw.ops.matmul(a, b) + offset

    body.__name__ = "<b>größe</b>"
    op, (a, b) = tw.op(body), np.random.default_rng(0).standard_normal((2, 40, 40), np.float32)
    tensors, options = (tw.spec(("m", 40)), tw.const(b)), {"report": tmp_path / "r.html", "workers": 1}
    kernel = tw.tune(op, *tensors, budget=300, sizes={"m": 64}, target=target, options=options)
    np.testing.assert_allclose(kernel(a[:7]), a[:7] @ b + 3, atol=1e-4)
    again = tw.compile(op, *tensors, target=target)
    assert artifact_of(again).schedule_origin.startswith("tuned result")
    assert again.source("loops") == kernel.source("loops")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert all(
        part in page for part in ("Speed over trials", "Roofline", "[[schedule]]", "Its loops", "&lt;b&gt;größe")
    )
    assert "<b>" not in page and "http" not in page


def test_wrong_crashing_and_hanging_candidates_cost_one_trial_each(monkeypatch, tmp_path):
    few_candidates(monkeypatch, 6)
    monkeypatch.setattr(station, "WORKER_COMMAND", ("-m", "tests.tuning.faulty_worker"))
    monkeypatch.setattr(station, "_RUN_SECONDS", 1.5)
    monkeypatch.setenv("FAULT_COUNTER", str(tmp_path))
    x = np.arange(100_000, dtype=np.float32)
    workloads, options = [Workload(program_of(window_sum, x), examples={"x": x})], Options(workers=1)
    with pytest.warns(RuntimeWarning, match="compiler bug") as warned:
        (result,) = tune_workloads(workloads, "cpu", "exact", None, 300, options, start=time.monotonic()).results
    statuses = [outcome.status for _, outcome in result.task.units[0].trials]
    assert statuses[:5] == ["ok", "wrong", "crashed", "timeout", "ok"]
    assert "out[99998] is nan instead of 199997" in str(warned[0].message) and "Segmentation" in str(warned[1].message)
    assert result.winner.picks["out"] not in [pick for pick, _ in result.task.units[0].trials[1:4]]
    assert len(list(store.trials_folder().glob("bug-*/reproduce.py"))) == 2


@pytest.mark.slow
def test_a_reproducer_runs_by_itself():
    task = task_of(program_of(window_sum, tw.spec(64)))
    for directives, code, words in ({}, 0, "the result is right"), ({"out": (Split("j", 2),)}, 1, "'j'"):
        folder = write_reproducer(task, None, directives, Outcome("wrong", message="x")).rpartition(": ")[2]
        done = subprocess.run([sys.executable, Path(folder, "reproduce.py")], capture_output=True, text=True)
        assert done.returncode == code and words in done.stdout + done.stderr


@pytest.mark.slow
def test_a_network_is_tuned_stage_by_stage(monkeypatch, tmp_path):
    few_candidates(monkeypatch, 3)
    program, options = network_program(), Options(tmp_path / "s.toml", tmp_path / "r.html")
    (result,) = tune_workloads([Workload(program)], "cpu", "exact", None, 300, options, start=time.monotonic()).results
    assert set(result.task.counts) == {"ok"} and all(unit.trials for unit in result.task.units)
    (entry,) = read_schedules(tmp_path / "s.toml")
    assert entry.stages.keys() >= {stage.name for stage, _ in tunable(program, CPU)}
    x = np.random.default_rng(2).standard_normal((64, 48), np.float32)
    np.testing.assert_allclose(
        compile_program(program, CPU, entry.stages, "")(x), evaluate(program, [x], {})[0], atol=1e-5
    )


def stored_trials():
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(store.database_path())) as database:
        return database.execute("SELECT subject, sketch, choices FROM trials").fetchall()
    return []


def wait_for(condition, *processes):
    for _ in range(3000):
        if condition():
            return
        assert all(process.poll() is None for process in processes)
        time.sleep(0.1)
    pytest.fail("waited five minutes")


@contextlib.contextmanager
def running(*words):
    """In a process group of its own, like a command in a terminal."""
    command = [sys.executable, "-m", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def tuner(*words):
    return running("tilewright", "tune", *words, "--budget", 900, "--json")


def interrupt(process):
    os.killpg(process.pid, signal.SIGINT)
    summary = json.loads(process.communicate()[0])
    assert process.returncode == 130 and summary["interrupted"]
    return summary["workloads"]


@pytest.mark.slow
def test_after_kill_9_it_resumes_and_ctrl_c_writes_the_best(tmp_path):
    output = tmp_path / "s.toml"
    output.write_text("# my notes\n")
    with tuner(*MATMUL, "-o", output) as first:
        wait_for(lambda: len(stored_trials()) >= 4, first)
        first.kill()
        wait_for(lambda: not [path for path in tmp_path.glob("tilewright-*") if path.is_dir()])
    before = len(stored_trials())
    with tuner(*MATMUL, "-o", output) as second:
        wait_for(lambda: len(stored_trials()) >= before + 3, second)
        (result,) = interrupt(second)
    assert result["trials_resumed"] == before and result["seconds"] <= result["seconds_before"]
    assert len(set(stored_trials())) == len(stored_trials())
    assert output.read_text().startswith("# my notes\n") and read_schedules(output)[0].microseconds > 0


@pytest.mark.slow
def test_two_tuners_share_a_store_and_a_file_and_time_goes_where_it_pays(tmp_path):
    (tmp_path / "w.toml").write_text(
        'version = 1\n[[workload]]\nop = "matmul"\narg = { a = "64x64", b = "64x64" }\n'
        '[[workload]]\nop = "matmul"\narg = { a = "64x64", b = "64x72" }\ncalls = 1000\n'
    )
    output = tmp_path / "s.toml"
    with tuner(*MATMUL, "-o", output) as first, tuner(tmp_path / "w.toml", "-o", output) as second:
        wait_for(lambda: len(stored_trials()) >= 30 and len({row[0] for row in stored_trials()}) == 3, first, second)
        (single,), (rare, frequent) = interrupt(first), interrupt(second)
    assert len(read_schedules(output)) == 3 and frequent["trials"] > 2 * rare["trials"]
    assert len(stored_trials()) == single["trials"] + rare["trials"] + frequent["trials"]


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import numpy as np, tilewright as tw\n"
        "print('started')\n"
        "double = tw.op(lambda x: x * 2)\n"
        "print(tw.tune(double, tw.spec(4), budget=20)(np.ones(4, 'float32')))\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True)
    assert done.stdout == "started\n[2. 2. 2. 2.]\n"


@pytest.mark.slow
def test_a_cluster_survives_losing_a_worker(tmp_path, capfd):
    need(importlib.util.find_spec("distributed"), "Dask is not installed")
    file, local = tmp_path / "scheduler.json", ("--host", "127.0.0.1", "--no-dashboard")
    unseen = "--dashboard-address", "127.0.0.1:0"
    with contextlib.ExitStack() as stack:
        stack.enter_context(running("dask", "scheduler", *local, *unseen, "--port", 0, "--scheduler-file", file))
        wait_for(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address, log = json.loads(file.read_text())["address"], []

        def logged(words):
            log.append(capfd.readouterr().err)
            return "".join(log).count(words)

        worker = "dask", "worker", address, *local, *unseen, "--nthreads", 1, "--no-nanny"
        doomed, _ = (stack.enter_context(running(*worker)) for _ in range(2))
        wait_for(lambda: logged("Registered to") == 2)
        with pytest.raises(tw.Error, match="(?s)no worker of .* can run aarch64-android.*is not used"):
            tw.tune(window_sum, tw.spec(9), target="aarch64-android", options={"cluster": address})
        process = stack.enter_context(tuner(*MATMUL, "--cluster", address, "-o", tmp_path / "s.toml"))
        wait_for(lambda: len(stored_trials()) >= 3, process)
        doomed.kill()
        wait_for(lambda: logged("lost the worker"), process)
        before = len(stored_trials())
        wait_for(lambda: len(stored_trials()) >= before + 3, process)
        (result,) = interrupt(process)
    assert logged("workers: 2") and result["trials_by_status"].keys() <= {"ok", "illegal"}
    assert result["seconds"] <= result["seconds_before"] and read_schedules(tmp_path / "s.toml")[0].op == "matmul"


def test_turns_cancel_a_machine_that_keeps_slowing_down():
    clock = itertools.count(1000)
    slow, fast = (mock.Mock(samples=lambda seconds, work=work: [work * next(clock)]) for work in (3, 2))
    first, second = in_turns([slow, fast], seconds=0)
    assert first / second == pytest.approx(1.5, rel=1.5e-3)


@pytest.mark.slow
def test_a_scan_and_a_loaded_length_are_tuned(monkeypatch, target):
    few_candidates(monkeypatch, 4)
    x, lengths = np.random.default_rng(0).random((40, 50), np.float32), np.arange(40, dtype=np.int32)
    kernel = tw.tune(smoothed_prefixes, x, lengths, budget=120, target=target, options={"workers": 1})
    np.testing.assert_allclose(kernel(x, lengths), smoothed_prefixes.reference(x, lengths), rtol=1e-5)
    again = tw.compile(smoothed_prefixes, x, lengths, target=target)
    assert artifact_of(again).schedule_origin.startswith("tuned result")
