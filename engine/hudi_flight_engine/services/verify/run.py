"""The checks of a verification, in order."""

from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.services.verify import dates, files
from hudi_flight_engine.services.verify.findings import Finding, Report, Verification
from hudi_flight_engine.services.verify.indexes import check_indexes
from hudi_flight_engine.services.verify.rows import RowCheck
from hudi_flight_engine.services.verify.survey import Survey
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.properties import check_not_dropped


def verify(storage: Storage, runtime: Runtime) -> Verification:
    report = Report()
    try:
        _check(Survey(storage), runtime, report)
    except CorruptError as error:  # in the properties or the timeline, on which all else rests
        report.add([Finding("unreadable", str(error))])
    check_not_dropped(storage)
    return report.result()


def _check(survey: Survey, runtime: Runtime, report: Report) -> None:
    lost = list(files.lost_files(survey))
    report.add(lost)
    report.add(files.stray_files(survey))
    report.add(files.missing_markers(survey))
    report.add(dates.future_commits(survey.before, runtime.clock()))
    _check_metadata_table(survey, report)

    reported = {finding.path for finding in lost}
    slices = survey.snapshot.all_slices()
    whole = [one for one in slices if reported.isdisjoint(file.path for file in one.files)]
    if whole:  # a table with no rows may have no schema either
        RowCheck(survey.snapshot, runtime, report).run(whole)
    if report.result().totals.keys() <= {"duplicate_key", "stray_file", "future_commit"}:
        check_indexes(survey.storage, runtime, report)


def _check_metadata_table(survey: Survey, report: Report) -> None:
    if isinstance(survey.indexed, UnsupportedError):
        report.warn(f"the metadata table was not read, for lack of support: {survey.indexed}")
    elif isinstance(survey.indexed, CorruptError):
        report.add([Finding("metadata_table", str(survey.indexed))])
    elif survey.indexed is not None:
        report.add(files.metadata_differences(survey, survey.indexed))
