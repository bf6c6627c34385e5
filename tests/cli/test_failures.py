"""When the machine or the cluster lets a command down: one line, a non-zero exit, no litter."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import LocalCluster

import qrgame
from qrgame.runtime import workers
from qrgame.runtime.cluster import dask_executor
from qrgame.runtime.errors import QrgameError

ROOT = Path(qrgame.__file__).parents[1]
MAIN = "from qrgame.cli.main import main; main()"
CLUSTER = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp"}
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and Linux's limits")


def python(code, *arguments, environment=(), **keys):
    keys = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | keys
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = os.environ | {"PYTHONPATH": paths} | dict(environment)
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=variables, timeout=200, **keys)


def assert_one_line(result, cause):
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and cause in result.stderr, result.stderr


@pytest.fixture
def game(tmp_path):
    qrgame.save_game(qrgame.Game(sites=["Łąka", "b"], follower={"utility": [0, 1]}), tmp_path / "g")
    return [tmp_path / "g", "--sampler", "exact"]


@linux
@pytest.mark.parametrize("command", ["--help", "evaluate", "sample"])
def test_output_to_a_full_disk_or_a_closed_pipe(game, command):
    reader, writer = os.pipe()
    os.close(reader)
    with Path("/dev/full").open("w") as full, os.fdopen(writer, "w") as pipe:
        assert_one_line(python(MAIN, command, *game, stdout=full), "No space left")
        assert_one_line(python(MAIN, command, *game, stdout=pipe), "Broken pipe")


@linux
def test_no_output_at_all(game):
    assert_one_line(python(MAIN, "evaluate", *game, preexec_fn=lambda: os.close(1)), "closed")


def test_a_name_that_the_output_cannot_spell(game):
    result = python(MAIN, "sample", *game, environment={"PYTHONIOENCODING": "cp1252"})
    assert result.returncode == 0 and "\\u0141\\u0105ka" in result.stdout


@linux
def test_a_file_that_does_not_fit_leaves_the_old_one(tmp_path):
    qrgame.save_game(qrgame.generate("county", 2), path := tmp_path / "game.json")
    old = path.read_text()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)); "
    result = python(
        limit + MAIN, "generate", "county", "-o", path, environment={"PYTHONDONTWRITEBYTECODE": "1"}
    )
    assert_one_line(result, "File too large")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == old


@linux
def test_a_kill_in_mid_write_leaves_a_whole_file_and_no_draft(tmp_path):
    code = f"""
import os, sys
from qrgame.runtime.files import write_whole
os.fsync = lambda _: os.kill(os.getpid(), {signal.SIGTERM.value})
write_whole(sys.argv[1], "new")"""
    assert python(code, tmp_path / "sheet").returncode == -signal.SIGTERM
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


@linux
@pytest.mark.parametrize(
    ("loaded", "room"), [("numpy", 2**26), ("qrgame.samplers.selection", 2**29)]
)
def test_too_little_memory(tmp_path, loaded, room):
    rows = "".join(f"{k},1,s{k % 20_000}\n" for k in range(49_000))
    (tmp_path / "v.csv").write_text("visitor,period,site\n" + rows)
    limit = f"""
import resource, psutil, {loaded}
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + {room},) * 2)
"""
    assert_one_line(python(limit + MAIN, "learn", "v.csv", "-o", "g", cwd=tmp_path), "memory")


def test_a_cluster_with_no_workers(game):
    hurry = "from qrgame.runtime import cluster; cluster.CLUSTER_PATIENCE_SECONDS = 1; "
    with LocalCluster(n_workers=0, **CLUSTER) as cluster:
        result = python(hurry + MAIN, "sample", *game, "--scheduler", cluster.scheduler_address)
    assert_one_line(result, "has no workers")


def test_a_cluster_that_loses_its_last_worker(monkeypatch):
    monkeypatch.setattr("qrgame.runtime.cluster.CLUSTER_PATIENCE_SECONDS", 1)
    with (
        LocalCluster(n_workers=1, **CLUSTER) as cluster,
        dask_executor(cluster.scheduler_address) as executor,
    ):
        cluster.sync(cluster.workers[0].close)
        with pytest.raises(QrgameError, match="has no workers"):
            workers.run_all(executor, abs, [(1,)], 1.0)


@pytest.mark.parametrize("in_mid_job", [True, False])
def test_a_lost_scheduler(in_mid_job):
    serve = f"""
import os, distributed
cluster = distributed.LocalCluster(n_workers=1, **{CLUSTER})
print(cluster.scheduler_address, flush=True)
os.read(0, 1)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", serve], **pipes) as cluster:
        job = f"""
import os, time
from qrgame.cli.main import main
from qrgame.runtime.cluster import dask_executor
from qrgame.runtime.workers import run_all

@main.command()
def job():
    with dask_executor({cluster.stdout.readline().strip()!r}) as executor:
        KILL

main(["job"])"""
        kill = f"os.kill({cluster.pid}, 9); time.sleep(0.5); run_all(executor, abs, [(1,)], 1)"
        if in_mid_job:
            kill = f"run_all(executor, os.kill, [({cluster.pid}, 9)], 1)"
        assert_one_line(python(job.replace("KILL", kill)), "lost the Dask scheduler")


def test_workers_cost_nothing_until_they_are_used():
    code = """
import sys
from qrgame.runtime.workers import LocalWorkers
with LocalWorkers(4):
    print("multiprocessing" in sys.modules)"""
    assert python(code).stdout == "False\n"


@pytest.fixture
def compiled(tmp_path):
    """Runs a kernel that calls one in another file, and says whether it came from the cache."""
    (package := tmp_path / "package").mkdir()
    head = "from qrgame.runtime.compiled import kernel\n"
    (package / "inner.py").write_text(head + "@kernel\ndef inner(x): return x + 1")
    (package / "outer.py").write_text(
        head + "from package.inner import inner\n@kernel\ndef outer(x): return 2 * inner(x)"
    )
    code = "from package.outer import outer; print(outer(1), len(outer.stats.cache_hits))"

    def run(folder=tmp_path / "cache"):
        variables = {"NUMBA_CACHE_DIR": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
        result = python(code, environment=variables, cwd=tmp_path)
        assert sorted(path.name for path in package.iterdir()) == ["inner.py", "outer.py"]
        return result.stdout.strip() + result.stderr

    return run


def test_compiled_code_is_reused_unless_damaged_or_stale(compiled, tmp_path):
    assert [compiled(), compiled()] == ["4 0", "4 1"]
    inner, outer = sorted((tmp_path / "cache/qrgame").iterdir())
    inner.write_bytes(b"")
    outer.write_bytes(outer.read_bytes()[:999] + b"?" * 99 + outer.read_bytes()[1098:])
    assert [compiled(), compiled()] == ["4 0", "4 1"]
    callee = tmp_path / "package/inner.py"
    callee.write_text(callee.read_text().replace("+ 1", "+ 2"))
    assert compiled() == "6 0"


def test_a_cache_that_cannot_be_written(compiled, tmp_path):
    (tmp_path / "file").touch()
    assert compiled(tmp_path / "file/cache") == "4 0"


@linux
def test_an_empty_cache_variable_means_the_usual_folder(compiled, tmp_path):
    variables = {"XDG_CACHE_HOME": "", "NUMBA_CACHE_DIR": "", "HOME": str(tmp_path / "home")}
    python("from package.inner import inner; inner(1)", environment=variables, cwd=tmp_path)
    assert len(list((tmp_path / "home/.cache/qrgame").iterdir())) == 1
    assert not (tmp_path / "qrgame").exists()


def test_compilation_switched_off(game):
    result = python(MAIN, "evaluate", *game, environment={"NUMBA_DISABLE_JIT": "1"})
    assert_one_line(result, "NUMBA_DISABLE_JIT")
