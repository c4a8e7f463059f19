import signal
import threading
import time
from types import SimpleNamespace

import pytest

from export_pipeline.runners import Runner


@pytest.mark.parametrize(
    ("options", "kind", "in_process", "shared_disk"),
    [
        ("", "local", True, True),
        ("--runner direct", "local", True, True),
        ("--direct_running_mode=multi_processing", "local", False, True),
        ("--runner=DaskRunner", "dask", False, True),
        ("--runner=DaskRunner --dask_client_address=localhost:1", "dask", False, False),
        ("--runner=DaskRunner --dask_scheduler_file=f --shared_disk", "dask", False, True),
        ("--runner=PortableRunner --environment_type=EXTERNAL", "remote", False, False),
        ("--runner=FlinkRunner --environment_type=LOOPBACK", "remote", False, True),
        ("--runner=apache_beam.runners.DataflowRunner", "remote", False, False),
    ],
)
def test_where_workers_are(options, kind, in_process, shared_disk):
    runner = Runner(options.split())
    assert (runner.kind, runner.in_process, runner.shared_disk) == (kind, in_process, shared_disk)


def test_a_ctrl_c_that_another_thread_receives_cancels_the_job():
    cancelled = threading.Event()

    def wait_until_finish():
        time.sleep(0.2)  # Until the main thread waits.
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        cancelled.wait(20)

    job = SimpleNamespace(wait_until_finish=wait_until_finish, cancel=cancelled.set)
    with pytest.raises(KeyboardInterrupt):
        Runner(["--runner=PortableRunner"]).run(SimpleNamespace(run=lambda: job))
    assert cancelled.is_set()


def test_the_default_runner_downloads_nothing():
    assert type(Runner(["--runner=DirectRunner"]).pipeline().runner).__name__ == "FnApiRunner"
