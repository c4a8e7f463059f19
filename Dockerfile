# A Beam worker, for Dataflow and the portable runners. See docs/runners.md.
# The tag must be the Beam version in requirements.lock, and the launcher's Python version.
FROM apache/beam_python3.11_sdk:2.78.0 AS beam

FROM python:3.11-slim
COPY --from=beam /opt/apache/beam /opt/apache/beam

WORKDIR /src
COPY requirements.lock pyproject.toml README.md LICENSE ./
COPY transforms transforms
COPY export_pipeline export_pipeline
# The lock gives workers the launcher's library versions, which unchanged exports are judged by.
RUN pip install --no-cache-dir --constraint requirements.lock ".[s3]" "apache-beam[gcp]"

WORKDIR /
ENTRYPOINT ["/opt/apache/beam/boot"]
