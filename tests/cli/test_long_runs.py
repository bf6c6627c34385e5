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

GAME = qrgame.generate("county", 27, seed=1)
COMMAND = [sys.executable, "-c", "from qrgame.cli.main import main; main()", "solve", "--json"]


@pytest.fixture(scope="module")
def alone():
    return qrgame.solve(GAME, sampler="xor")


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
def test_workers_change_nothing(alone, executor):
    with executor(2) as workers:
        shared = qrgame.solve(GAME, sampler=XorSampler(executor=workers))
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
            shared = qrgame.solve(GAME, sampler=XorSampler(executor=executor))
    assert killed.is_set()
    assert (shared.rewards == alone.rewards).all()


@pytest.mark.parametrize("name", [name for name, found in installed_solvers().items() if found])
def test_a_time_limit_reaches_into_a_query(name):
    query = hard_query(Solver(name))
    with time_limit(0.2), pytest.raises(OutOfTime):
        query.ask()


def test_a_time_limit_keeps_the_best_rewards_so_far():
    before = qrgame.evaluate(GAME, None, "dm", sampler="exact").objective  # it also compiles
    solution = qrgame.solve(GAME, sampler="exact", optimiser=PaperSgd(T=10**9), time_limit=2)
    assert solution.status == "unfinished"
    assert qrgame.evaluate(GAME, solution.rewards, "dm", sampler="exact").objective < before


@pytest.mark.parametrize("name", ["highs", "gurobi", "cplex", "scip"])
def test_ctrl_c_in_mid_query_is_not_swallowed(name):
    if not installed_solvers()[name]:
        pytest.skip(f"{name} is not installed")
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
    qrgame.save_game(GAME, tmp_path / "game.json")
    saved = tmp_path / "run.json"
    command = [*COMMAND, tmp_path / "game.json", "--paper", "--share-pools", "-T", "25"]
    command += ["--checkpoint", saved]
    with launch([*command, "--workers", "2"]) as process:
        wait_until(lambda: rounds_saved(saved) >= 2)
        children = psutil.Process(process.pid).children()
        process.send_signal(how)
        output = process.stdout.read()
    wait_until(lambda: not any(map(alive, children)))
    assert len(children) >= 2 and rounds_saved(saved) < 25
    if how == signal.SIGINT:
        assert (process.returncode, json.loads(output)["status"]) == (130, "unfinished")
    resumed = json.loads(subprocess.check_output(command))
    unbroken = qrgame.solve(GAME, optimiser=PaperSgd(T=25, share_pools=True))
    assert resumed["rewards"] == unbroken.rewards.tolist()
