# A Beam worker, for Dataflow and the portable runners. `make image` sets the arguments from the
# launcher's environment; the defaults are those of requirements.lock.
ARG PYTHON=3.11
ARG BEAM=2.78.0

# tf.Transform cannot be installed on arm64 Linux, which Docker would choose on a Mac.
FROM --platform=linux/amd64 apache/beam_python${PYTHON}_sdk:${BEAM} AS beam

FROM --platform=linux/amd64 python:${PYTHON}-slim
COPY --from=beam /opt/apache/beam /opt/apache/beam

WORKDIR /src
COPY requirements.lock pyproject.toml README.md LICENSE ./
COPY transforms transforms
COPY export_pipeline export_pipeline
ARG BEAM
ARG VERSIONS="--constraint requirements.lock"
RUN pip install --no-cache-dir ".[s3,hub,text]" "apache-beam==${BEAM}" ${VERSIONS}

WORKDIR /
ENTRYPOINT ["/opt/apache/beam/boot"]
