"""A model on a running TensorFlow Serving, asked over gRPC."""

from collections.abc import Callable, Collection
from typing import Any, Self

import grpc
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from export_pipeline.transforms.addresses import ServerAddress
from export_pipeline.transforms.errors import ExportError, brief
from export_pipeline.transforms.runtime import logs
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.savedmodel.endpoints import Arrays

_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 10, 120
_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_ADVICE = {
    grpc.StatusCode.NOT_FOUND: "Check the model's name and version against the server's config.",
    grpc.StatusCode.UNAVAILABLE: "Check that it runs, without TLS, and that this is its --port.",
    grpc.StatusCode.DEADLINE_EXCEEDED: "Check that this is its --port, and that it is not stuck.",
    grpc.StatusCode.UNIMPLEMENTED: "Check that this is a TensorFlow Serving.",
}


class RemoteModel:
    """Every request goes to the version that was being served when this was made."""

    def __init__(self, address: ServerAddress) -> None:
        self._address, self.version = address, address.version
        unlimited = [(f"grpc.max_{way}_message_length", -1) for way in ("send", "receive")]
        self._channel = grpc.insecure_channel(address.host, unlimited)
        self._stub = PredictionServiceStub(self._channel)
        request = metadata.GetModelMetadataRequest(metadata_field=["signature_def"])
        response = self._ask(self._stub.GetModelMetadata, request, _SECONDS_TO_CONNECT)
        if response.model_spec.HasField("version"):
            self.version = response.model_spec.version.value
        found = metadata.SignatureDefMap.FromString(response.metadata["signature_def"].value)
        self.signatures = {
            name: signature
            for name, signature in sorted(found.signature_def.items())
            if not name.startswith("__saved_model")
        }

    def predict(self, signature: str, inputs: Arrays, outputs: Collection[str]) -> Arrays:
        """Raises `LoaderError` if the model rejects it, `ExportError` if the server has gone."""
        request = logs.predict_log(signature, inputs).predict_log.request
        request.output_filter.extend(outputs)
        return logs.arrays_in(self._ask(self._stub.Predict, request, _SECONDS_TO_ANSWER).outputs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def _ask(self, method: Callable[..., Any], request: Any, seconds: float) -> Any:
        request.model_spec.name = self._address.name
        if self.version is not None:
            request.model_spec.version.value = self.version
        try:
            return method(request, timeout=seconds)
        except grpc.RpcError as error:
            if method is self._stub.Predict and error.code() not in _GONE:
                raise LoaderError(brief(error)) from None
            advice = _ADVICE.get(error.code(), "")
            raise ExportError(f"{self._address} gave no answer: {brief(error)}. {advice}") from None
