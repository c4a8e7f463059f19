"""The gate itself. One model is in memory at a time, and the source is run once if all is well.

Calls and answers lie in temporary files, so memory does not grow with the rows.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.gate.compare import Comparison, Reference, Verdict
from export_pipeline.transforms.gate.doubts import shifted_doubts, too_little_compared
from export_pipeline.transforms.gate.latency import compare_latency
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.live import LiveAnswers
from export_pipeline.transforms.gate.producers import producers_of
from export_pipeline.transforms.gate.report import Report
from export_pipeline.transforms.passes.hosts import refuse_unrunnable
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.causes import refuse_if_unanswerable
from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError
from export_pipeline.transforms.runtime.runner import (
    LOADER_NAMES,
    ModelRunner,
    Outcome,
    answered,
    first_error,
    session_config,
)
from export_pipeline.transforms.runtime.timing import Timing
from export_pipeline.transforms.samples.calls import CallPlan, Samples, plan_calls
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.interface import interface_in, signature_changes
from export_pipeline.transforms.spool import Spool
from export_pipeline.transforms.text import listing

_PLACES = {str(key): name for key, name in LOADER_NAMES.items()} | {"server": "the server"}


@dataclass(frozen=True)
class Live:
    """A traced model, the recorded answers of the function that it came from, and the limits."""

    traced: Path
    answers: Path
    limits: Limits


@dataclass(frozen=True)
class Trial:
    """What the gate is asked to check."""

    source: Path
    result: Path
    limits: Limits = field(default_factory=Limits)
    samples: Samples = None
    label: str | None = None
    signatures: Mapping[str, str] | None = None
    """The result's signatures, mapped to the source's; None for all, under their own names."""
    compares: bool = True
    """False only loads the result and makes one request to each signature."""
    soft_placement: bool = False
    live: Live | None = None
    encoding: str | None = None
    xla: bool = False
    """Whether the server may compile."""
    rounded: Collection[str] = ()
    """The result's signatures that the port has rounded, for which made-up inputs prove less."""
    needs_samples: Refused | None = None
    """What to raise if one of those has no samples, where made-up inputs can never be enough."""


@dataclass
class _Judged:
    """What came of a result's answers in one loader."""

    verdict: Verdict | None = None
    failures: list[str] = field(default_factory=list)
    has_answered: bool = False


def check(trial: Trial) -> Report:
    """The result passes if the report has no failures. Raises `ExportError` if it cannot tell."""
    with ModelRunner.source(trial.source, trial.signatures) as source:
        return Check(trial, source).run()


class Check:
    """One run of the gate."""

    def __init__(self, trial: Trial, source: ModelRunner) -> None:
        self._trial, self._source = trial, source
        self._report = Report("outputs" if trial.compares else "load")
        self._wanted: Sequence[Outcome] = ()
        self._shifted: Sequence[Call] = ()
        self._wanted_shifted: Sequence[Outcome] = ()
        self._source_timing: Timing | None = None

    @property
    def _calls(self) -> Sequence[Call]:
        return self._report.calls

    @functools.cached_property
    def _reference(self) -> Reference:
        return self._study(self._wanted)

    def _study(self, answers: Sequence[Outcome]) -> Reference:
        producers = producers_of(self._source.model, self._source.signatures)
        return Reference(self._calls, answers, self._trial.limits, producers)

    def run(self) -> Report:
        trial, source, report = self._trial, self._source, self._report
        self._plan()
        with ModelRunner.result(trial.result, trial.soft_placement, trial.xla) as result:
            report.failures += interface_changes(source, result.model.signatures)
            steps = (self._run_source, self._run_cpp, self._run_python, self._run_unedited)
            for step in steps:
                if not report.failures:
                    step(result)
        return self._concluded()

    def _concluded(self) -> Report:
        trial, report = self._trial, self._report
        if trial.compares and not report.failures:
            report.account_for_gaps(self._wanted)
            verdict = next(iter(report.verdicts.values()))
            report.failures += too_little_compared(self._reference, verdict, trial.rounded)
            report.account_for_label(trial.label, trial.limits)
        return report

    def _plan(self) -> None:
        trial, source, report = self._trial, self._source, self._report
        if not source.signatures:
            raise ExportError(f"{trial.source} has no signatures. Save it again with one.")
        for name in set(source.signatures.values()) - source.model.signatures.keys():
            raise ExportError(f"The source has no signature {name!r} to compare the result with.")
        refuse_unrunnable(source.model, source.signatures.values())
        trial.limits.check_names(
            (name, output)
            for name, own in source.signatures.items()
            for output in endpoints(source.model.signatures[own].outputs)
        )
        if (error := source.load_error("cpp")) and source.load_error("python"):
            raise ExportError(f"The source itself loads in neither loader: {error}")
        rounds = None if trial.compares else 1
        plan = plan_calls(
            source.model,
            trial.samples,
            trial.label,
            source.signatures,
            source.probes,
            rounds,
            trial.encoding,
        )
        report.calls = plan.calls
        for name, complaint in plan.unchecked.items():
            refuse_if_unanswerable(name, complaint)
        if trial.compares:
            self._refuse_unvouched(plan)
            self._shifted = plan.shifted(trial.rounded)
        for name, complaint in plan.unchecked.items():
            report.leave_unchecked(name, f"it accepts no generated input ({complaint})")
        report.warnings += [
            f"{name} was checked on generated inputs, as the samples do not fit it: {reason}"
            for name, reason in plan.unfitted.items()
            if name not in plan.unchecked
        ]

    def _refuse_unvouched(self, plan: CallPlan) -> None:
        trial = self._trial
        lacking = sorted({*plan.generated, *plan.unchecked}.intersection(trial.rounded))
        if not (trial.needs_samples and lacking):
            return plan.refuse_unchecked()
        if not trial.samples:
            raise trial.needs_samples
        why = f" ({plan.unfitted[lacking[0]]})" if lacking[0] in plan.unfitted else ""
        raise Refused(
            f"{trial.needs_samples} Those given do not fit {listing(lacking)}{why}, which it "
            f"changes too. Write `samples: {{{lacking[0]}: FILE, ...}}`, with a file for each "
            "signature, or keep only the others under `signatures`."
        )

    def _run_source(self, _: ModelRunner) -> None:
        source, report = self._source, self._report
        self._wanted = source.answer(self._calls)
        if complaint := first_error(self._wanted):
            in_python = source.answer(self._calls, "python")
            if len(answered(in_python)) > len(answered(self._wanted)):
                self._wanted = in_python
                report.skipped["cpp"] = f"The source answers only in Python ({complaint})."
        for call, outcome in zip(self._calls, self._wanted, strict=True):
            if isinstance(outcome, LoaderError) and call.origin:
                refuse_if_unanswerable(call.signature, outcome)
                raise ExportError(
                    f"The source itself cannot answer {call.signature} on {call.origin}: {outcome} "
                    "Check the samples; a map under `samples` gives each signature its own."
                )
        timed = self._timed_call()
        self._source_timing = source.timing(timed) if timed else None
        if self._shifted:
            self._wanted_shifted = source.answer(self._shifted)
        self._check_live()
        source.unload()

    def _check_live(self) -> None:
        if not (live := self._trial.live) or not self._trial.compares:
            return
        recorded = LiveAnswers(live.answers)
        if live.traced == self._trial.source and recorded.begin(
            self._calls, self._source.signatures
        ):
            verdict = recorded.judge(self._source.model, self._wanted, live.limits)
        else:
            self._source.unload()
            with ModelRunner.source(live.traced) as traced:
                verdict = recorded.judge(traced.model, traced.answer(recorded.calls), live.limits)
        self._report.live = verdict
        self._report.failures += [
            f"Before any port, the saved model differs from the live function: {failure}"
            for failure in verdict.failures
        ]

    def _run_cpp(self, result: ModelRunner) -> None:
        if error := result.load_error("cpp"):
            self._report.failures.append(_cannot("load", "cpp", error))
            return
        report = self._report
        self._record("cpp", self._judge("cpp", result.answers(self._calls)))
        if self._shifted and not report.failures:
            got = result.answer(self._shifted)
            report.failures += shifted_doubts(
                self._reference, self._shifted, self._wanted_shifted, got
            )
        if not report.failures:
            self._time(result)

    def _time(self, result: ModelRunner) -> None:
        if (call := self._timed_call()) and self._source_timing:
            latency = compare_latency(call, self._source, self._source_timing, result)
            self._report.latency = latency
            self._report.warnings += latency.warnings() if latency else []

    def _run_python(self, result: ModelRunner) -> None:
        """The source's answers from the C++ loader serve here too, until they show a fault."""
        load_error = result.load_error("python")
        got = result.answer(self._calls, "python")
        result.unload()
        if not load_error and not (judged := self._judge("python", got)).failures:
            self._record("python", judged)
            return
        source_error = self._source.load_error("python")
        again = self._source.answer(self._calls, "python")
        self._source.unload()
        if complaint := source_error or first_error(again):
            self._report.skipped["python"] = f"The source fails there too ({complaint})."
        if load_error and not source_error:
            self._report.failures.append(_cannot("load", "python", load_error))
        elif not load_error:
            # Where only the result answers, it is still held to the other loader's answer.
            wanted = Spool(
                first if isinstance(own, LoaderError) and not isinstance(its, LoaderError) else own
                for first, own, its in zip(self._wanted, again, got, strict=True)
            )
            self._record("python", self._judge("python", got, wanted))

    def _run_unedited(self, result: ModelRunner) -> None:
        """So far a view has stood in for the result, and it is the real files that get served."""
        if not result.is_patched:
            return
        config = session_config(self._trial.soft_placement)
        try:
            with CppModel(self._trial.result, config, result.readable, xla=result.xla) as loaded:
                for call in itertools.islice(self._answered_calls(), 1):
                    loaded.run(call.signature, call.inputs)
        except LoaderError as error:
            self._report.failures.append(_cannot("run", "cpp", error))

    def _record(self, loader: str, judged: _Judged) -> None:
        if judged.has_answered or not self._calls:
            self._report.loaders.append(loader)
        if judged.verdict:
            self._report.verdicts[loader] = judged.verdict
        self._report.failures += judged.failures

    def _judge(
        self, loader: str, got: Iterable[Outcome], wanted: Sequence[Outcome] | None = None
    ) -> _Judged:
        """Only the calls that the source answers count. `wanted` replaces its first answers."""
        judged, comparison = _Judged(), None
        if self._trial.compares:
            comparison = Comparison(self._reference if wanted is None else self._study(wanted))
        for call, answer, outcome in zip(self._calls, wanted or self._wanted, got, strict=True):
            if not isinstance(outcome, LoaderError):
                judged.has_answered = True
            elif not isinstance(answer, LoaderError):
                judged.failures.append(_cannot(f"answer {call.signature}", loader, outcome))
                return judged
            if comparison:
                comparison.add(call, answer, outcome)
        if comparison:
            judged.verdict = comparison.verdict()
            where = f"Only in {_PLACES[loader]}: " if loader == "python" else ""
            judged.failures += [where + failure for failure in judged.verdict.failures]
        return judged

    def _answered_calls(self) -> Iterator[Call]:
        return (self._calls[position] for position in answered(self._wanted))

    def _timed_call(self) -> Call | None:
        """The first request to the main signature."""
        if not self._trial.compares or "cpp" in self._report.skipped:
            return None
        return min(
            self._answered_calls(),
            key=lambda c: (not c.origin, c.signature != "serving_default"),
            default=None,
        )


def _cannot(do: str, loader: str, error: LoaderError) -> str:
    sentence = f"The result does not {do} in {_PLACES[loader]}: {error}"
    if "XLA compilation disabled" not in sentence:
        return sentence
    return (
        f"{sentence}. Export it, to remove its XLA marks, or start the server with "
        "--xla_cpu_compilation_enabled=true and set `server: {xla: true}`."
    )


def interface_changes(source: ModelRunner, signatures: Mapping[str, Any]) -> list[str]:
    """A result may differ in nothing, even where clients would not notice."""
    held, new = (interface_in(side, dense=True) for side in (source.model.signatures, signatures))
    old = {name: held[old_name] for name, old_name in source.signatures.items()}
    if old.keys() != new.keys():
        return [f"The result has the signatures {list(new)}, not {sorted(old)}."]
    for signature in (*old.values(), *new.values()):
        signature["method"] = "predict"  # The gate calls every signature that way.
        for output in signature["outputs"].values():
            output["shape"] = None  # It is only what was inferred; real shapes are compared.
    return [f"Signature {c['signature']}: {c['change']}." for c in signature_changes(old, new)]
