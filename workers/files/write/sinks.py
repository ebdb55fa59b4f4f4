"""Which file a rendered record goes to: the one output, or a batch's results and their error file."""

from pathlib import Path
from typing import Protocol

from milena.workers.files.outcome import RecordOutcome
from milena.workers.files.records import FileRecord
from milena.workers.files.wording import counted
from milena.workers.files.write.output_files import OutputFile, OutputFiles, beside


class FileSink(Protocol):
    def write(self, record: FileRecord, outcome: RecordOutcome) -> None: ...

    def finish(self) -> list[str]:
        """Lines for the summary, naming the files that the user did not name."""


class SingleFileSink:
    def __init__(self, outputs: OutputFiles, path: Path | None) -> None:
        self.output = outputs.open(path)

    def write(self, record: FileRecord, outcome: RecordOutcome) -> None:
        self.output.write(outcome.data)

    def finish(self) -> list[str]:
        return []


class ResultSink:
    """OpenAI keeps failed requests in a second file. On standard output they stay among the rest."""

    def __init__(self, outputs: OutputFiles, path: Path) -> None:
        self._outputs = outputs
        self._results = outputs.open(path)
        self._errors_path = beside(path, "errors")
        self._errors: OutputFile | None = None
        self._error_count = 0
        outputs.supersede(self._errors_path)

    def write(self, record: FileRecord, outcome: RecordOutcome) -> None:
        if not outcome.is_error:
            self._results.write(outcome.data)
            return
        self._errors = self._errors or self._outputs.open(self._errors_path, claimed=True)
        self._errors.write(outcome.data)
        self._error_count += 1

    def finish(self) -> list[str]:
        return [f"{self._errors_path}: {counted(self._error_count, 'failed request')}"] if self._errors else []
