"""Real Beam engines on loopback."""

import contextlib
import json
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest

from export_pipeline import storage
from export_pipeline.versions import VersionStore
from tests.cli import EXECUTABLE, command, environment
from tests.pipeline.project import READER_FILES, SCALE, answer, numbers, save_scale, write
from tests.processes import is_gone, wait_for
from tests.servers import minio, s3  # noqa: F401

pytestmark = pytest.mark.slow

STALLS_ONCE = """
import os
import time
from pathlib import Path

from scale import build

def stalls_once(folder):
    if not Path(folder, "stalled").exists():
        Path(folder, "pid").write_text(str(os.getpid()))
        Path(folder, "pid").rename(Path(folder, "stalled"))
        time.sleep(600)
    return build(100)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def start(tmp_path):
    """Starts a process in a folder of its own, and kills it and its children after the test."""
    started = []
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # Beam's pool runs `python`.

    def start(name, *arguments, cwd=None):
        (tmp_path / name).mkdir()
        with (
            (tmp_path / f"{name}.out").open("w") as out,
            (tmp_path / f"{name}.log").open("w") as log,
        ):
            process = psutil.Popen(
                list(map(str, arguments)),
                cwd=cwd or tmp_path / name,
                env=environment(TMPDIR=str(tmp_path / name), PATH=path),
                stdout=out,
                stderr=log,
            )
        started.append(process)
        return process

    yield start
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def test_dask_publishes_each_export_once_though_a_worker_is_killed(tmp_path, start):
    port = free_port()
    address, local = f"tcp://127.0.0.1:{port}", ["--host=127.0.0.1", "--no-dashboard"]
    local.append("--dashboard-address=127.0.0.1:0")
    dask = [sys.executable, "-m", "dask"]
    start("scheduler", *dask, "scheduler", f"--port={port}", *local)
    workers = [
        start(
            name, *dask, "worker", address, "--nthreads=1", "--no-nanny", "--memory-limit=0", *local
        )
        for name in ("first", "second")
    ]
    exports = [
        {"name": f"m{n}", "source": "b.py:build", "args": {"factor": n}} for n in range(1, 7)
    ]
    stalls = {"name": "m100", "source": "b.py:stalls_once", "args": {"folder": str(tmp_path)}}
    exports[3:3] = [stalls, {"name": "bad", "source": "b.py:build", "args": {"factor": "x"}}]
    config = json.dumps({"output": "out", "exports": exports})
    project = write(
        tmp_path / "project", {"scale.py": SCALE, "b.py": STALLS_ONCE, "c.yaml": config}
    )
    wait_for(lambda: is_listening(port))
    run = start(
        "run",
        *(EXECUTABLE, "run", project / "c.yaml", "--json", "--force", "--shared_disk"),
        *("--", "--runner=DaskRunner", f"--dask_client_address={address}"),
    )

    wait_for(lambda: (tmp_path / "stalled").exists() or run.poll() is not None, 300)
    child = psutil.Process(int((tmp_path / "stalled").read_text()))
    wait_for(lambda: len(list(project.glob("out/m*/1"))) >= 2, 300)
    (victim,) = [worker for worker in workers if worker in child.parents()]
    victim.kill()

    assert run.wait(300) == 1, (tmp_path / "run.log").read_text()
    results = {r["name"]: r for r in json.loads((tmp_path / "run.out").read_text())["exports"]}
    assert "could not convert" in results.pop("bad")["error"]
    for name, result in results.items():
        assert (result["status"], numbers(project / "out" / name)) == ("published", [1])
        assert answer(result["path"]) == int(name[1:])
    assert len(results) == 7
    assert is_gone(child.pid)
    assert list(project.glob("out/.*")) == []


def test_a_portable_worker_without_our_disk_publishes_to_minio(tmp_path, s3, start):  # noqa: F811
    config = f"""
        output: {s3}/serving
        defaults: {{samples: rows.jsonl, precision: float16}}
        exports:
          - {{name: built, source: reader.py:build, depends_on: [weight.txt, words.txt]}}
          - {{name: saved, source: saved}}
          - {{name: bad, source: reader.py:build}}
    """
    project = write(tmp_path / "project", READER_FILES | {"c.yaml": config})
    save_scale(project / "saved", 3.0)
    jobs, pool = free_port(), free_port()
    beam = [sys.executable, "-m"]
    start("jobs", *beam, "apache_beam.runners.portability.local_job_service_main", "-p", jobs)
    wait_for(lambda: is_listening(jobs))
    arguments = [
        *("run", project / "c.yaml", "--json", "--", "--runner=PortableRunner"),
        *(f"--job_endpoint=localhost:{jobs}", "--sdk_location=container"),
        *("--environment_type=EXTERNAL", f"--environment_config=localhost:{pool}"),
    ]
    start("pool", *beam, "apache_beam.runners.worker.worker_pool_main", "--service_port", pool)
    wait_for(lambda: is_listening(pool))
    run = start("run", EXECUTABLE, *arguments)

    # Once a worker has begun, all has been shipped, and the project goes out of its reach.
    wait_for(lambda: any(tmp_path.glob("pool/export-pipeline-*")) or run.poll() is not None, 300)
    hidden = project.rename(tmp_path / "hidden")
    assert run.wait(300) == 1, (tmp_path / "run.log").read_text()
    results = {r["name"]: r for r in json.loads((tmp_path / "run.out").read_text())["exports"]}
    unlisted = results.pop("bad")["error"]
    assert f"No such file or directory: '{project}/weight.txt'" in unlisted
    assert "`depends_on`" in unlisted
    assert [result["error"] for result in results.values()] == [None, None]
    answers = [answer(storage.fetch(r["path"], tmp_path / "fetched")) for r in results.values()]
    assert answers == [2 + 10 + 1, 3]
    store = VersionStore(f"{s3}/serving/built")
    assert "assets.extra/tf_serving_warmup_requests" in store.newest().manifest.files
    assert store.newest().manifest.notes["source"]["assets"] == ["words.txt"]
    assert storage.glob(f"{s3}/serving/.staging/.*") == []

    hidden.rename(project)
    again = command(*arguments[:2], "--only=built", "--only=saved", *arguments[2:], expect=0)
    assert [result["seconds"] for result in again.exports.values()] == [0, 0]
    assert {result["status"] for result in again.exports.values()} == {"unchanged"}


def test_the_dataflow_job_graph(tmp_path):
    config = "{output: out, exports: [{name: m, source: 'scale.py:build'}]}"
    write(tmp_path, {"scale.py": SCALE, "c.yaml": config})
    (tmp_path / "staging").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as endpoint:
        done = command(
            *("run", "c.yaml", "--json", "--shared_disk", "--", "--runner=DataflowRunner"),
            *("--project=p", "--region=r", "--job_name=j", "--no_auth"),
            *("--sdk_location=container", "--sdk_container_image=worker:test"),
            f"--dataflow_endpoint=http://localhost:{endpoint.getsockname()[1]}",
            *(f"--temp_location={tmp_path}/temp", f"--staging_location={tmp_path}/staging"),
            f"--template_location={tmp_path}/job.json",
            cwd=tmp_path,
            expect=0,
            timeout=60,
        )
    from apache_beam.portability.api import beam_runner_api_pb2

    graph = tmp_path / "staging/pipeline.pb"
    pipeline = beam_runner_api_pb2.Pipeline.FromString(graph.read_bytes())
    transforms = pipeline.components.transforms
    root = transforms[pipeline.root_transform_ids[0]]
    assert [transforms[name].unique_name for name in root.subtransforms] == [
        *("Jobs", "Trace", "Weights", "Bundle", "Images", "Port", "Verify", "Measure"),
        *("Publish", "Finish"),
    ]
    assert "worker:test" in (tmp_path / "job.json").read_text()
    assert done.exports["m"]["status"] == "planned"
    assert not (tmp_path / "out").exists()
