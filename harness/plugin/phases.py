"""One test's reports, from each rank to the one report that the user sees."""

import pickle
import warnings
from typing import Any, NamedTuple

import pytest
from _pytest._code.code import ReprEntryNative, ReprExceptionInfo, ReprFileLocation, ReprTraceback

from harness._torch.knock_on import is_knock_on
from harness._util import clock
from harness._util.errors import RunError
from harness._util.wording import name_ranks
from harness.runtime import pickling
from harness.runtime.messages import Died, EarlyEnd, Failed
from harness.runtime.outcome import RunOutcome

_WEIGHTS = [None, EarlyEnd.XFAILED, EarlyEnd.SKIPPED, EarlyEnd.EXITED]  # whose report stands for the test
_PHASES = {"setup": " in set-up", "teardown": " in teardown"}


class Leavings(NamedTuple):
    """What a rank's test leaves besides its outcome."""

    warnings: list[tuple[str, bytes, str, int]]  # message, pickled category, file, line
    sections: list[tuple[str, str]]
    properties: list[tuple[str, Any]]
    unexpected_pass: dict[str, Any] | None  # the report, if the rank passed against an xfail mark


def failure_in(
    report: pytest.TestReport, error: BaseException | None, config: pytest.Config
) -> Failed | None:
    """A phase that did not pass, as a message. A pass against an xfail mark is a pass here."""
    if report.passed or (error is None and report.longreprtext.startswith("[XPASS(strict)]")):
        return None
    early_end = (
        None if report.failed else EarlyEnd.XFAILED if hasattr(report, "wasxfail") else EarlyEnd.SKIPPED
    )
    summary = pickling.summarise(error) if error else report.longreprtext.strip().rpartition("\n")[2]
    # Only the failing lines decide what counts as identical: the full text has addresses and tmp paths.
    crash = getattr(report.longrepr, "reprcrash", None)
    identity = f"{report.when} {crash or report.longreprtext}"
    knock_on = error is not None and is_knock_on(error)
    wants_gpu = error is not None and pickling.wants_gpu(error)
    return Failed(
        clock.now(),
        summary,
        identity,
        pickling.dumps(serialised(report, config)),
        early_end,
        knock_on,
        wants_gpu,
    )


def serialised(report: pytest.TestReport, config: pytest.Config) -> dict[str, Any]:
    data: dict[str, Any] = config.hook.pytest_report_to_serializable(config=config, report=report)
    return data


def is_raised_in_caller(outcome: RunOutcome) -> bool:
    """Whether the result is one of the harness's own errors, rather than a report from a rank."""
    causes = outcome.causes()
    if outcome.verdict_leads():
        return bool(outcome.broken) or not outcome.verdict_follows_xfail
    return bool(causes) and (isinstance(causes[0][1], Died) or _report_data(causes[0][1]) is None)


def fail_as_the_ranks_did(outcome: RunOutcome) -> None:
    """So that hooks in the caller, such as one that stops a class at its first failure, see an exception."""
    if outcome.has_failed():
        pytest.fail(getattr(outcome.causes()[0][1], "summary", ""), pytrace=False)


def _report_data(trouble: Failed) -> dict[str, Any] | None:
    """None if the rank failed outside the test, such as in making its group."""
    try:
        data = pickle.loads(trouble.payload or b"")
    except Exception:
        return None
    return data if isinstance(data, dict) else None


def _leavings(outcome: RunOutcome) -> dict[int, Leavings]:
    return {rank: pickle.loads(value) for rank, value in sorted(outcome.values.items()) if value}


def pass_on_leavings(item: pytest.Item, outcome: RunOutcome) -> None:
    """Record the ranks' warnings and properties here, once each."""
    leavings = _leavings(outcome).values()
    for text, category, file, line in dict.fromkeys(found for left in leavings for found in left.warnings):
        message = warnings.WarningMessage(text, pickle.loads(category), file, line)
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
        )
    recorded = [*item.user_properties, *(pair for left in leavings for pair in left.properties)]
    item.user_properties[:] = {repr(pair): pair for pair in recorded}.values()


def merge_into(
    report: pytest.TestReport,
    call: pytest.CallInfo[None],
    outcome: RunOutcome,
    config: pytest.Config,
    name_all: bool = True,
) -> None:
    """Make the caller's report say what the ranks said."""
    leavings = _leavings(outcome)
    for rank, left in leavings.items():
        sections = [(title, _without_knock_ons(text)) for title, text in left.sections]
        report.sections += [(f"{title} (rank {rank})", text) for title, text in sections if text]
    if is_raised_in_caller(outcome):
        if report.failed and isinstance(error := outcome.error(), RunError):
            report.longrepr = _as_failure(str(error), report)  # the caller's traceback would say nothing
        return
    if call.excinfo and not outcome.has_failed():  # the caller's own, such as a warning that is an error
        return
    causes = sorted(outcome.causes(), key=lambda cause: _WEIGHTS.index(getattr(cause[1], "early_end", None)))
    if not causes:
        data = next((left.unexpected_pass for left in leavings.values() if left.unexpected_pass), None)
        if data:
            _copy_outcome(report, data, config)
        else:  # the suite's hooks have judged it on the ranks, where its state is
            report.outcome, report.longrepr = "passed", None
            vars(report).pop("wasxfail", None)
        return
    ranks, trouble = causes[0]
    assert isinstance(trouble, Failed)
    phase = _copy_outcome(report, _report_data(trouble) or {}, config)
    if report.failed:
        if phase == "setup":
            report.when = "setup"  # an error, as any failing fixture is
        aftermath = outcome.aftermath()
        if cut_short := set(range(outcome.world_size)) - outcome.values.keys():
            aftermath += f"\nStopped before the end of teardown: {name_ranks(cut_short)}."
        who = f"{name_ranks(ranks)} of {outcome.world_size}"
        if name_all or len(ranks) < outcome.world_size:
            _put_first(report, who, f"Failed{_PHASES.get(phase, '')} on {who}.", aftermath.strip())
    elif isinstance(report.longrepr, tuple) and len(ranks) < outcome.world_size:
        file, line, reason = report.longrepr
        report.longrepr = file, line, f"{reason} (on {name_ranks(ranks)})"


def _as_failure(text: str, report: pytest.TestReport) -> ReprExceptionInfo:
    """Unlike a plain string, this gives the short summary only its headline."""
    file, line, _ = report.location
    return ReprExceptionInfo(
        reprtraceback=ReprTraceback([ReprEntryNative([f"{text}\n"])], extraline=None, style="native"),
        reprcrash=ReprFileLocation(file, (line or 0) + 1, text.partition("\n")[0]),
    )


def _without_knock_ons(log: str) -> str:
    """torch logs every failed collective, so each waiting peer would add a broken connection."""
    return "".join(line for line in log.splitlines(keepends=True) if "c10d_logger.py" not in line)


def _copy_outcome(report: pytest.TestReport, data: dict[str, Any], config: pytest.Config) -> str:
    theirs: pytest.TestReport = config.hook.pytest_report_from_serializable(config=config, data=data)
    report.outcome, report.longrepr = theirs.outcome, theirs.longrepr
    vars(report).pop("wasxfail", None)
    if hasattr(theirs, "wasxfail"):
        report.wasxfail = theirs.wasxfail
    return str(theirs.when)


def _put_first(report: pytest.TestReport, who: str, headline: str, aftermath: str) -> None:
    rich: Any = report.longrepr
    entries = rich.chain[0][0] if hasattr(rich, "chain") else getattr(rich, "reprtraceback", None)
    if entries is None or not entries.reprentries:
        report.longrepr = f"{headline}\n\n{report.longreprtext}\n{aftermath}".strip()
        return
    entries.reprentries = [ReprEntryNative([f"{headline}\n"]), *entries.reprentries]
    if rich.reprcrash:
        rich.reprcrash.message = f"[{who}] {rich.reprcrash.message}"
    if aftermath:
        rich.addsection("other ranks", aftermath)
