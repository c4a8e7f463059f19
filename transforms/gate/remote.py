"""The gate for a model on a running server, which others may be using."""

from collections.abc import Iterator, Mapping

from export_pipeline.transforms.gate.check import Check, Trial, interface_changes
from export_pipeline.transforms.gate.report import Report
from export_pipeline.transforms.runtime import effects
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.remote import RemoteModel
from export_pipeline.transforms.runtime.runner import ModelRunner, Outcome
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.spool import Spool


def check_server(trial: Trial, server: RemoteModel) -> Report:
    """Like `check`, with `server` in place of `trial.result`."""
    with ModelRunner.source(trial.source, trial.signatures) as source:
        return _ServerCheck(trial, source).ask(server)


class _ServerCheck(Check):
    def ask(self, server: RemoteModel) -> Report:
        source, report = self._source, self._report
        self._plan()
        served = server.signatures
        if source.signatures.keys() <= served.keys():  # More of them do no harm.
            served = {name: served[name] for name in source.signatures}
        report.failures += interface_changes(source, served)
        if report.failures:
            return report
        outputs = dict(self._comparable())
        report.calls = Spool(call for call in self._calls if call.signature in outputs)
        if not report.calls:
            report.failures += ["Nothing can be asked of the server.", *report.warnings]
            return report
        self._run_source(source)
        self._wanted = Spool(
            answer
            if isinstance(answer, LoaderError)
            else {name: answer[name] for name in outputs[call.signature]}
            for call, answer in zip(self._calls, self._wanted, strict=True)
        )
        self._record("server", self._judge("server", self._answers(server, outputs)))
        return self._concluded()

    def _comparable(self) -> Iterator[tuple[str, list[str]]]:
        """The signatures that may be called, with the outputs that should be the source's."""
        model, report = self._source.model, self._report
        for name, own in self._source.signatures.items():
            declared, random = model.signatures[own].outputs, effects.random_outputs(model, own)
            outputs = [key for key in sorted(declared) if declared[key].name and key not in random]
            if why := _why_not_called(model, own, outputs):
                report.leave_unchecked(name, why)
                continue
            report.warnings += [
                f"Output {key!r} of {name} was NOT checked: it is random, sparse or ragged."
                for key in sorted(declared.keys() - outputs)
            ]
            yield name, outputs

    def _answers(self, server: RemoteModel, outputs: Mapping[str, list[str]]) -> Iterator[Outcome]:
        for call in self._calls:
            try:
                yield server.predict(call.signature, call.inputs, outputs[call.signature])
            except LoaderError as error:
                yield error


def _why_not_called(model: SavedModel, signature: str, outputs: list[str]) -> str | None:
    if effects.changes_state(model, signature):
        return "a request would change the server's state"
    if not all(info.name for info in model.signatures[signature].inputs.values()):
        return "the server takes no sparse or ragged input"
    return None if outputs else "its outputs are random, sparse or ragged"
