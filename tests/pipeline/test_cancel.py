"""Ctrl-C cancels the job of each command, on a job service that would run it for ever."""

import concurrent.futures
import signal
import threading

import grpc
import pytest
from apache_beam.portability.api import beam_job_api_pb2 as api
from apache_beam.portability.api import beam_job_api_pb2_grpc as services

from export_pipeline import run
from export_pipeline.predict.launch import PredictRequest, predict_file
from tests.pipeline.project import save_scale, write
from tests.platforms import needs_tf_transform

pytestmark = pytest.mark.slow

FILES = {
    "rows.csv": "x\n1.5\n",
    "prepare.py": "def prepare(inputs):\n    return inputs",
    "export.yaml": "{output: out, exports: [{name: m, source: saved}]}",
    "analysis.yaml": "{output: out, exports: [{name: m, preprocess: "
    "{fn: 'prepare.py:prepare', data: rows.csv}}]}",
}


class Jobs(services.JobServiceServicer):
    """Presses Ctrl-C at the worst time: the job exists, and its launcher does not know its id."""

    def __init__(self):
        self.cancelled, self.over = [], threading.Event()

    def DescribePipelineOptions(self, request, context):
        return api.DescribePipelineOptionsResponse()

    def Prepare(self, request, context):
        return api.PrepareJobResponse(preparation_id="prepared")

    def Run(self, request, context):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        self.over.wait(0.5)
        return api.RunJobResponse(job_id="the-job")

    def GetStateStream(self, request, context):
        yield api.JobStateEvent(state=api.JobState.RUNNING)
        self.over.wait()

    def GetMessageStream(self, request, context):
        self.over.wait()
        yield from ()

    def Cancel(self, request, context):
        self.cancelled.append(request.job_id)
        return api.CancelJobResponse(state=api.JobState.CANCELLED)


@pytest.mark.parametrize("work", ["export", "analysis", "predict"])
def test_ctrl_c_cancels_the_remote_job(tmp_path, work):
    if work == "analysis":
        needs_tf_transform()
    saved = save_scale(write(tmp_path, FILES) / "saved", 2.0)
    jobs, server = Jobs(), grpc.server(concurrent.futures.ThreadPoolExecutor(8))
    services.add_JobServiceServicer_to_server(jobs, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    options = ["--runner=PortableRunner", f"--job_endpoint={address}", "--shared_disk"]
    options += ["--environment_type=EXTERNAL", f"--environment_config={address}"]
    options += ["--sdk_location=container"]
    files = map(str, (saved, tmp_path / "rows.csv", tmp_path / "out/a.csv"))
    request = PredictRequest(*files, beam_options=options)
    config = tmp_path / f"{work}.yaml"
    server.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            predict_file(request) if work == "predict" else run(config, beam_options=options)
        assert jobs.cancelled == ["the-job"]
    finally:
        jobs.over.set()
        server.stop(0)
    assert [file for file in tmp_path.glob("out/**/*") if file.is_file()] == []
