"""One analysis, from data files to a tf.Transform output. It runs in a child process."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import apache_beam as beam
import pyarrow as pa
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.io.filesystems import FileSystems
from tensorflow_transform.beam.tft_beam_io.transform_fn_io import WriteTransformFn
from tensorflow_transform.tf_metadata import metadata_io

from export_pipeline import storage
from export_pipeline.config.fields import FunctionName
from export_pipeline.isolation.stopping import interruptible
from export_pipeline.reads.record import Read
from export_pipeline.reads.watch import Watch
from export_pipeline.runners import Runner
from export_pipeline.tft_analysis import cache, schemas
from export_pipeline.tft_analysis.columns import Column, infer_columns
from export_pipeline.tft_analysis.function import PreprocessingFunction
from export_pipeline.tft_analysis.shards import write_shards
from export_pipeline.transforms.errors import ExportError, brief
from export_pipeline.transforms.progress import Progress
from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.table import Table
from export_pipeline.transforms.tft_bundle.layout import ANALYSIS_NOTES
from export_pipeline.transforms.user_code.functions import local_modules
from export_pipeline.versions.scratch import scratch_area, sweep

_ORIGIN = b"export_pipeline.origin"


def analyse(
    cached: cache.CachedAnalysis, scratch: Path, beam_options: Sequence[str]
) -> tuple[Path, list[Read], dict[str, str]]:
    """Returns a tf.Transform output in `scratch`, what its function read, and its raw types."""
    preprocess, encoding = cached.preprocess, cached.encoding
    data = str(preprocess.data)
    chosen = {data: [storage.path_at(file) for file in cached.data_files]}
    local = preprocess.map_locations(lambda at: str(storage.fetch(at, scratch, chosen.get(at))))
    files = [file for file in storage.row_files_at(str(local.data)) if file.stat().st_size]
    if not storage.is_remote(data):
        files = list(filter(set(chosen[data]).__contains__, files))
    name = FunctionName(str(local.fn))
    watch = Watch(name)
    with watch.watching():
        function = PreprocessingFunction(name)
    if isinstance(local.schema_, str):
        columns = schemas.read_schema(Path(local.schema_))
    else:
        tables = _tables(files, encoding, (), "finding the types")
        columns = infer_columns(tables, local.schema_ or {}, cached.live_types)
    rows = 0
    if columns:
        with watch.watching():
            columns, used = function.fit(columns, data)
        tables = _tables(files, encoding, list(columns), "reading the data")
        rows = write_shards(tables, columns, used, scratch / "shards")
    if not rows:
        raise ExportError(f"{data} is empty: it has no rows to analyse. Check `preprocess.data`.")
    transform = _run(function.function, columns, scratch, cached.output, Runner(beam_options))
    reads = [read for read in watch.reads() if not Path(read["path"]).is_relative_to(scratch)]
    metadata = tft.DatasetMetadata(schemas.as_schema(columns))
    metadata_io.write_metadata(metadata, str(transform / tft.TFTransformOutput.RAW_METADATA_DIR))
    types = {feature: columns[feature].type for feature in sorted(used)}
    notes = {
        "fn": name.function,
        "types": types,
        "data": [f.name for f in files[:100]],
        "rows": rows,
    }
    (transform / ANALYSIS_NOTES).write_text(json.dumps(notes), encoding="utf-8")
    return transform, reads, types


def _tables(
    files: Sequence[Path], encoding: str | None, wanted: Sequence[str], doing: str
) -> Iterator[Table]:
    progress = Progress(doing, len(files))
    for file in files:
        yield open_table(file, wanted, encoding)
        progress.advance()


def _run(
    function: Callable[..., Any],
    columns: Mapping[str, Column],
    scratch: Path,
    output: str,
    runner: Runner,
) -> Path:
    # tf.Transform fails on Dask and cannot use S3, and a template would give no result.
    reachable = output.startswith("gs://") or (runner.shared_disk and not storage.is_remote(output))
    elsewhere = runner.kind == "remote" and reachable and not runner.template
    if not elsewhere and runner.kind != "local":
        runner = Runner()
    _send_users_modules_by_value()
    with interruptible(), _staging(scratch, output if elsewhere else None) as staging:
        names = sorted(file.name for file in (scratch / "shards").iterdir())
        shards = [storage.join(staging, "shards", name) for name in names]
        try:
            _build(pipeline := runner.pipeline(), function, columns, shards, staging)
            runner.run(pipeline)
        except ExportError:
            raise
        except Exception as error:  # Runners wrap what went wrong in types of their own.
            where = f" on {runner.name}" if elsewhere else ""
            raise ExportError(f"The analysis failed{where}: {brief(error)}") from error
        result = storage.join(staging, "transform")
        if elsewhere and not storage.is_remote(staging):
            storage.upload(Path(result), result := str(scratch / "transform"))
        return storage.fetch(result, scratch)


def _build(
    pipeline: beam.Pipeline,
    function: Callable[..., Any],
    columns: Mapping[str, Column],
    shards: list[str],
    staging: str,
) -> None:
    beam.coders.registry.register_coder(pa.RecordBatch, _ByReference)
    with tft_beam.Context(storage.join(staging, "temporary")):
        batches = (
            pipeline | "ListShards" >> beam.Create(shards) | "Read" >> beam.FlatMap(_read_shard)
        )
        data = (batches, schemas.adapter_config(columns))
        transform = data | "Analyse" >> tft_beam.AnalyzeDataset(function)
        _ = transform | "Write" >> WriteTransformFn(storage.join(staging, "transform"))


def _read_shard(location: str) -> Iterator[pa.RecordBatch]:
    with FileSystems.open(location) as file:
        shard = pa.ipc.open_file(file)
        for index in range(shard.num_record_batches):
            yield _batch_of(shard, location, index)


def _batch_of(shard: Any, location: str, index: int) -> pa.RecordBatch:
    return shard.get_batch(index).replace_schema_metadata({_ORIGIN: json.dumps([location, index])})


class _ByReference(beam.coders.Coder):
    """Encodes a batch as its place in a shard.

    An analysis of an analysed value takes a second pass, and the local runner keeps in memory
    whatever a later pass needs. This way that is a few bytes for each batch.
    """

    def encode(self, batch: pa.RecordBatch) -> bytes:
        return batch.schema.metadata[_ORIGIN]

    def decode(self, encoded: bytes) -> pa.RecordBatch:
        location, index = json.loads(encoded)
        with FileSystems.open(location) as file:
            return _batch_of(pa.ipc.open_file(file), location, index)


@contextlib.contextmanager
def _staging(scratch: Path, output: str | None) -> Iterator[str]:
    """A folder that holds the shards and that every worker reaches."""
    if output is None:
        yield str(scratch)
        return
    sweep(home := storage.join(output, cache.FOLDER))
    with scratch_area(home) as staging:
        storage.upload(scratch / "shards", storage.join(staging, "shards"))
        yield staging


def _send_users_modules_by_value() -> None:
    """Workers cannot import them by name, so their functions travel whole."""
    files = set(local_modules())
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if isinstance(file, str) and str(Path(file).absolute()) in files:
            with contextlib.suppress(ValueError):
                cloudpickle.register_pickle_by_value(module)
