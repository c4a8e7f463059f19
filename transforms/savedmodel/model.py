"""A SavedModel folder, opened as protos. None of the model's code runs, and no weight is read."""

import functools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from google.protobuf import message, text_format
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.core.protobuf.meta_graph_pb2 import (
    AssetFileDef,
    MetaGraphDef,
    SignatureDef,
    TensorInfo,
)

from export_pipeline.transforms.checkpoint.lfs import refuse_lfs_pointer
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.extensions import register_ops
from export_pipeline.transforms.graph.program import Program, Reach

SERVE = "serve"
INIT_SIGNATURE = "__saved_model_init_op"
INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
TABLE_INITIALIZERS = "table_initializer"
ASSET_COLLECTION = "saved_model_assets"
CHECKPOINT = Path("variables", "variables")
MAX_PROTO_BYTES = 2**31 - 1


class SavedModel:
    """Passes edit `meta_graph` in memory, through `program`. The folder is never written to."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.file = self.folder / "saved_model.pb"
        if not self.file.is_file() and self.file.with_suffix(".pbtxt").is_file():
            self.file = self.file.with_suffix(".pbtxt")
        self.proto = _parse(self.file)
        self.meta_graph = _choose_meta_graph(self.proto, self.file)
        self.program = Program(self.meta_graph)
        register_ops(node.op for _, node in self.program.nodes())
        self._check_graph()
        for asset in self.assets:
            name = PurePosixPath(asset.filename.replace("\\", "/"))
            if name.is_absolute() or ".." in name.parts:
                raise ExportError(
                    f"{self.file} names the asset {asset.filename!r}, which lies outside its "
                    "assets folder. Export the model again from its code."
                )

    @property
    def tags(self) -> list[str]:
        return list(self.meta_graph.meta_info_def.tags)

    @property
    def is_tf2(self) -> bool:
        return self.meta_graph.HasField("object_graph_def")

    @property
    def signatures(self) -> dict[str, SignatureDef]:
        """The endpoints, by name."""
        every = self.meta_graph.signature_def
        return {name: every[name] for name in sorted(every) if not name.startswith("__saved_model")}

    @property
    def init_op(self) -> str | None:
        """The node that a loader runs after restoring: it fills tables and takes asset paths."""
        if INIT_SIGNATURE in self.meta_graph.signature_def:
            outputs = self.meta_graph.signature_def[INIT_SIGNATURE].outputs
            return Ref.parse(outputs[INIT_SIGNATURE].name).node
        names = (name for key in INIT_COLLECTIONS for name in self.collection(key))
        return next(names, None)

    @property
    def init_nodes(self) -> list[str]:
        """The init op or, in a TF1 graph that has none, its tables' initializers."""
        return [self.init_op] if self.init_op else self.collection(TABLE_INITIALIZERS)

    @property
    def restore_op(self) -> str:
        """The node that a loader runs to restore the checkpoint. Empty if there is none."""
        return Ref.parse(self.meta_graph.saver_def.restore_op_name).node

    @property
    def assets(self) -> list[AssetFileDef]:
        if self.meta_graph.asset_file_def or ASSET_COLLECTION not in self.meta_graph.collection_def:
            return list(self.meta_graph.asset_file_def)
        packed = self.meta_graph.collection_def[ASSET_COLLECTION].any_list.value
        return [AssetFileDef.FromString(asset.value) for asset in packed]

    @property
    def asset_nodes(self) -> list[str]:
        """The nodes that a loader feeds the assets' real paths to."""
        return [Ref.parse(asset.tensor_info.name).node for asset in self.assets]

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        """None for a model that has nothing to restore."""
        prefix = self.folder / CHECKPOINT
        needed = self.is_tf2 or self.restore_op
        return Checkpoint(prefix) if needed or Path(f"{prefix}.index").exists() else None

    def collection(self, key: str) -> list[str]:
        """The nodes in a TF1 collection."""
        if key not in self.meta_graph.collection_def:
            return []
        return [Ref.parse(n).node for n in self.meta_graph.collection_def[key].node_list.value]

    def tensors(self, *signatures: str) -> list[Ref]:
        """Every tensor that these signatures (by default, all) feed or fetch."""
        chosen = [self.signatures[name] for name in signatures or self.signatures]
        infos = [info for s in chosen for info in (*s.inputs.values(), *s.outputs.values())]
        return [Ref.parse(name) for info in infos for name in _tensor_names(info)]

    def reach(self, *signatures: str) -> Reach:
        """What a request to these signatures (by default, to any) can run."""
        return self.program.reach(ref.node for ref in self.tensors(*signatures))

    def serving_reach(self) -> Reach:
        """All that a server runs, restoring aside: the signatures and the init op."""
        return self.program.reach([*self.reach().top, *self.asset_nodes, *self.init_nodes])

    def ensure_init_op(self) -> bool:
        """Adds an init op if tables lack one, and returns whether it did.

        Python's loader fills a TF1 graph's tables unasked. A server needs to be told.
        """
        if self.init_op or not self.init_nodes:
            return False
        init = self.program.top.add("NoOp", "init_tables", after=self.init_nodes)
        self.meta_graph.collection_def[INIT_COLLECTIONS[0]].node_list.value[:] = [init.node]
        return True

    def _check_graph(self) -> None:
        missing = {ref.node for ref in self.tensors()} - self.program.top.nodes.keys()
        for body in self.program.bodies:
            missing |= body.ancestors(body.nodes) - body.nodes.keys() - set(body.arguments)
        if missing:
            raise ExportError(
                f"{self.file} is damaged: it refers to the node {min(missing)!r}, which it does "
                "not hold. Copy or save the model again."
            )


def _tensor_names(info: TensorInfo) -> Iterator[str]:
    sparse = info.coo_sparse
    parts = sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name
    yield from filter(None, (info.name, *parts))
    for component in info.composite_tensor.components:
        yield from _tensor_names(component)


def _parse(file: Path) -> saved_model_pb2.SavedModel:
    if not file.is_file():
        raise ExportError(f"{file} is missing. Give the folder that holds saved_model.pb.")
    refuse_lfs_pointer(file)
    if file.stat().st_size > MAX_PROTO_BYTES:
        raise ExportError(f"{file} is over 2 GB, which no loader reads. Save weights as variables.")
    try:
        if file.suffix == ".pbtxt":
            return text_format.Parse(file.read_text("utf-8-sig"), saved_model_pb2.SavedModel())
        return saved_model_pb2.SavedModel.FromString(file.read_bytes())
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise ExportError(
            f"{file} is cut short or damaged ({str(error)[:200]}). Copy or save the model again."
        ) from error


def _choose_meta_graph(proto: saved_model_pb2.SavedModel, file: Path) -> MetaGraphDef:
    """The graph tagged `serve` with the fewest other tags, or else the only one."""
    serving = [graph for graph in proto.meta_graphs if SERVE in graph.meta_info_def.tags]
    if serving or len(proto.meta_graphs) == 1:
        return min(serving or proto.meta_graphs, key=lambda graph: len(graph.meta_info_def.tags))
    if not proto.meta_graphs:
        raise ExportError(f"{file} is empty or cut short. Copy or save the model again.")
    tag_sets = "; ".join(",".join(graph.meta_info_def.tags) for graph in proto.meta_graphs)
    raise ExportError(
        f"{file} holds several graphs ({tag_sets}), and none is tagged {SERVE!r}. "
        "Export the one for inference under that tag."
    )
