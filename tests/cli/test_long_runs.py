"""Workers, time limits, Ctrl-C and resuming, with real processes."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from distributed import LocalCluster

import qrgame
from qrgame import LocalWorkers, PaperSgd, Solver, XorSampler
from qrgame.oracle.queries import installed_solvers
from qrgame.runtime.cluster import dask_executor
from qrgame.runtime.deadline import time_limit
from qrgame.runtime.errors import OutOfTime
from tests.oracle.test_solvers import hard_query

GAME = qrgame.generate("county", 14, seed=1)
SOLVERS = [name for name, found in installed_solvers().items() if found]
WITH_EAGER_WORKERS = (
    "import qrgame; qrgame.LocalWorkers.pays = lambda self, seconds: True\n"
    "from qrgame.cli.main import main; main()"
)
COMMAND = [sys.executable, "-c", WITH_EAGER_WORKERS, "solve", "--json"]


def paper_run(executor=None):
    """Each of its draws has a pool of its own, and the workers share them out."""
    sgd = PaperSgd(T=2, K=8, S=8, check_theorem=False)
    return qrgame.solve(GAME, sampler=XorSampler(executor=executor), optimiser=sgd)


@pytest.fixture(scope="module")
def alone():
    return paper_run()


def wait_until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    raise TimeoutError


def launch(command):
    """With Ctrl-C switched on, which a test run in the background would not pass down."""
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=restore)


def rounds_saved(path):
    return len(json.loads(path.read_text())["trace"]) if path.exists() else 0


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("executor", [LocalWorkers, ThreadPoolExecutor])
def test_workers_change_nothing(alone, executor, monkeypatch):
    monkeypatch.setattr(LocalWorkers, "pays", lambda self, seconds: True)
    with executor(2) as workers:
        shared = paper_run(workers)
    assert (shared.rewards == alone.rewards).all()


def test_losing_a_dask_worker_changes_nothing(alone):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster:
        victim, killed = next(iter(cluster.workers.values())), threading.Event()
        state = cluster.scheduler.workers[victim.worker_address]

        def kill_while_busy():
            wait_until(lambda: state.processing)
            psutil.Process(victim.pid).kill()
            killed.set()

        with dask_executor(cluster.scheduler_address) as executor:
            threading.Thread(target=kill_while_busy, daemon=True).start()
            for _ in range(100):
                assert (paper_run(executor).rewards == alone.rewards).all()
                if killed.is_set():
                    break
    assert killed.is_set()


@pytest.mark.parametrize("name", SOLVERS)
def test_a_time_limit_reaches_into_a_query(name):
    query = hard_query(Solver(name))
    with time_limit(0.2), pytest.raises(OutOfTime):
        query.ask()


def test_a_time_limit_ends_a_run_that_would_go_on():
    solution = qrgame.solve(GAME, sampler="exact", optimiser=PaperSgd(T=10**9), time_limit=0.3)
    assert solution.status == "unfinished"


@pytest.mark.parametrize("name", SOLVERS)
def test_ctrl_c_in_mid_query_is_not_swallowed(name):
    script = (
        "import sys; from tests.oracle.test_solvers import *\n"
        f"query = hard_query(Solver({name!r})); print(flush=True)\n"
        "try: query.ask()\n"
        "except KeyboardInterrupt: sys.exit(7)"
    )
    with launch([sys.executable, "-c", script]) as process:
        try:
            process.stdout.readline()
            time.sleep(1.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 7
        finally:
            process.kill()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_worker_and_resumes_to_the_same_answer(tmp_path, how):
    """The run would never end by itself, so the signal cannot come too late."""
    qrgame.save_game(GAME, tmp_path / "game.json")
    saved = tmp_path / "run.json"
    command = [*COMMAND, tmp_path / "game.json", "--paper", "-T", "1000000", "-K", "4", "-S", "4"]
    with launch([*command, "--checkpoint", saved, "--workers", "2"]) as process:
        wait_until(lambda: rounds_saved(saved) >= 2)
        children = psutil.Process(process.pid).children()
        process.send_signal(how)
        output = process.stdout.read()
    wait_until(lambda: not any(map(alive, children)))
    assert len(children) >= 2
    if how == signal.SIGINT:
        assert (process.returncode, json.loads(output)["status"]) == (130, "unfinished")
    last = rounds_saved(saved) + 1
    resumed, unbroken = (
        qrgame.solve(
            GAME,
            optimiser=PaperSgd(T=1_000_000, K=4, S=4),
            checkpoint=path,
            callback=lambda step: step.iteration == last,
        )
        for path in (saved, None)
    )
    assert (resumed.rewards == unbroken.rewards).all()


CTRL_C_WHILE_LOADING = """
import signal, qrgame
from qrgame.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
load = qrgame.example_game
qrgame.example_game = lambda name: signal.raise_signal(signal.SIGINT) or load(name)
main()
"""


@pytest.mark.parametrize(
    ("script", "options", "status"),
    [(CTRL_C_WHILE_LOADING, [], 130), (WITH_EAGER_WORKERS, ["--time-limit", "1e-6"], 0)],
    ids=["ctrl-c", "time limit"],
)
def test_a_stop_before_the_wish_is_set_gives_the_starting_rewards(script, options, status):
    command = [sys.executable, "-c", script, "solve", "--json", "--spread-evenly", *options]
    done = subprocess.run([*command, "--whole-points"], capture_output=True, check=False)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["status"], answer["objective"]) == (status, "unfinished", None)
    assert answer["rewards"] == qrgame.example_game("county").rewards.initial.tolist()
