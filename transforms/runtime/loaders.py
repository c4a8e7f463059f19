"""The two ways to load a SavedModel. Passing one says nothing about the other."""

import contextlib
import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2, meta_graph_pb2

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.runtime import c_api
from export_pipeline.transforms.runtime.confine import Confined
from export_pipeline.transforms.savedmodel.endpoints import (
    SPARSE_PARTS,
    Arrays,
    Endpoint,
    as_array,
    endpoints,
)


class LoaderError(ExportError):
    """TensorFlow could not load a model, or the model rejected a request."""


class TimedOut(LoaderError):
    """A request was cancelled because its time was up."""


class LoadedModel(ABC):
    """A model in memory. It keeps its state from one `run` to the next.

    It writes no file, and reads only its own and those that are `readable`.
    """

    def __init__(self, folder: str | Path, readable: Collection[str]) -> None:
        try:
            self._files = Confined(folder, readable)
        except ExportError as error:
            raise LoaderError(str(error)) from None

    @abstractmethod
    def run(self, signature: str, inputs: Mapping[str, Any]) -> Arrays:
        """Returns every output of `signature`, or raises `LoaderError`."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of the model's memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class CppModel(LoadedModel):
    """A model as TensorFlow Serving loads it. `config` is the session's ConfigProto.

    Without `xla`, a request that would compile fails, as it does on the stock server.
    """

    def __init__(
        self,
        folder: str | Path,
        config: Any = None,
        readable: Collection[str] = (),
        *,
        xla: bool = True,
    ) -> None:
        super().__init__(folder, readable)
        self._api = c_api.library()
        self._xla_switch = contextlib.nullcontext if xla else c_api.xla_disabled
        self._graph, self._session = self._api.NewGraph(), None
        self.timeout: float | None = None
        """Seconds after which a request is cancelled."""
        try:
            with self._xla_switch():
                meta_graph = self._load(self._files.folder, config)
        except c_api.StatusError as error:
            self.close()
            raise LoaderError(self._files.explain(error)) from None
        self._signatures = {
            name: (endpoints(signature.inputs), endpoints(signature.outputs))
            for name, signature in meta_graph.signature_def.items()
        }

    def run(self, signature: str, inputs: Mapping[str, Any], only: Collection[str] = ()) -> Arrays:
        """With `only`, no other outputs are computed."""
        if not self._session:
            raise LoaderError("The model has been closed.")
        takes, gives = _signature(self._signatures, signature)
        gives = {name: gives[name] for name in only or gives}
        arrays = _request(inputs, {name: endpoint.dtype for name, endpoint in takes.items()})
        try:
            with contextlib.ExitStack() as stack, self._xla_switch():
                tensors = [stack.enter_context(c_api.tensor_of(arrays[name])) for name in takes]
                return self._run(takes, tensors, gives)
        except c_api.StatusError as error:
            kind = TimedOut if error.code == tf.errors.DEADLINE_EXCEEDED else LoaderError
            raise kind(self._files.explain(error)) from None

    def close(self) -> None:
        if self._session:
            for end in (self._api.CloseSession, self._api.DeleteSession):
                with contextlib.suppress(c_api.StatusError), c_api.status() as status:
                    end(self._session, status)
        if self._graph:
            self._api.DeleteGraph(self._graph)
        self._graph = self._session = None

    def _load(self, folder: str | Path, config: Any) -> Any:
        api = self._api
        options, buffer = api.NewSessionOptions(), api.NewBuffer()
        try:
            if config is not None:
                serialized = config.SerializeToString()
                with c_api.status() as status:
                    api.SetConfig(options, serialized, len(serialized), status)
            tags = (ctypes.c_char_p * 1)(b"serve")
            with c_api.status() as status:
                self._session = api.LoadSessionFromSavedModel(
                    options, None, os.fsencode(folder), tags, 1, self._graph, buffer, status
                )
            filled = c_api.Buffer.from_address(buffer)
            serialized = ctypes.string_at(filled.data, filled.length)
            return meta_graph_pb2.MetaGraphDef.FromString(serialized)
        finally:
            api.DeleteSessionOptions(options)
            api.DeleteBuffer(buffer)

    def _run(
        self, takes: dict[str, Endpoint], tensors: list[int], gives: dict[str, Endpoint]
    ) -> Arrays:
        feeds, fetches = self._ports(takes), self._ports(gives)
        values = (ctypes.c_void_p * len(takes))(*tensors)
        answers = (ctypes.c_void_p * len(gives))()
        limit = config_pb2.RunOptions(timeout_in_ms=int((self.timeout or 0) * 1000))
        options = self._api.NewBufferFromString(limit.SerializeToString(), limit.ByteSize())
        try:
            with c_api.status() as status:
                self._api.SessionRun(
                    *(self._session, options),
                    *(feeds, values, len(takes)),
                    *(fetches, answers, len(gives)),
                    *(None, 0, None, status),
                )
            return dict(zip(gives, map(c_api.array_of, answers), strict=True))
        finally:
            self._api.DeleteBuffer(options)
            for answer in filter(None, answers):
                self._api.DeleteTensor(answer)

    def _ports(self, wanted: dict[str, Endpoint]) -> Any:
        ports = []
        for endpoint in wanted.values():
            node, _, index = endpoint.tensor.partition(":")
            if not (operation := self._api.GraphOperationByName(self._graph, node.encode())):
                raise LoaderError(f"The signature names {endpoint.tensor}, which the graph lacks.")
            ports.append(c_api.Output(operation, int(index or 0)))
        return (c_api.Output * len(ports))(*ports)


class PythonModel(LoadedModel):
    """A model as `tf.saved_model.load` gives it."""

    def __init__(self, folder: str | Path, readable: Collection[str] = ()) -> None:
        super().__init__(folder, readable)
        try:
            self._root = tf.saved_model.load(os.fspath(self._files.folder), tags=["serve"])
        except Exception as error:  # Old and damaged models raise nearly every type here.
            raise LoaderError(self._files.explain(error)) from None

    def run(self, signature: str, inputs: Mapping[str, Any]) -> Arrays:
        if self._root is None:
            raise LoaderError("The model has been closed.")
        function = _signature(self._root.signatures, signature)
        specs = function.structured_input_signature[1]
        arrays = _request(inputs, {name: spec.dtype for name, spec in specs.items()})
        try:
            tensors = {name: tf.constant(arrays[name], spec.dtype) for name, spec in specs.items()}
            return dense_arrays(function(**tensors))
        except (tf.errors.OpError, TypeError, ValueError) as error:
            raise LoaderError(self._files.explain(error)) from None

    def close(self) -> None:
        self._root = None


def dense_arrays(outputs: Mapping[str, Any]) -> Arrays:
    """What an eager function returned, under the names that `endpoints` gives."""
    flat: dict[str, Any] = {}
    for name, value in outputs.items():
        if isinstance(value, tf.SparseTensor):
            flat |= {f"{name}_{part}": getattr(value, part) for part in SPARSE_PARTS}
        elif isinstance(value, tf_private.CompositeTensor):
            parts = enumerate(tf.nest.flatten(value, expand_composites=True))
            flat |= {f"{name}_component_{n}": part for n, part in parts}
        elif value is not None and not isinstance(value, tf.Operation):
            flat[name] = value
    tensors = {name: tf.convert_to_tensor(value) for name, value in flat.items()}
    return {name: as_array(tensor.numpy(), tensor.dtype) for name, tensor in tensors.items()}


def _signature(signatures: Mapping[str, Any], name: str) -> Any:
    if name not in signatures:
        known = sorted(known for known in signatures if not known.startswith("__saved_model"))
        raise LoaderError(f"There is no signature {name!r}; the model has {known}.")
    return signatures[name]


def _request(inputs: Mapping[str, Any], dtypes: Mapping[str, tf.DType]) -> Arrays:
    if set(inputs) != set(dtypes):
        raise LoaderError(f"The signature takes {sorted(dtypes)}, not {sorted(inputs)}.")
    try:
        return {name: as_array(inputs[name], dtype) for name, dtype in dtypes.items()}
    except (TypeError, ValueError, OverflowError) as error:
        raise LoaderError(f"An input has the wrong type: {error}") from None
