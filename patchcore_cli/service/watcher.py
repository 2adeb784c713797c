"""Score each completed write in a directory exactly once."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from patchcore_cli.cache import cache_folder, path_key
from patchcore_cli.detector import Result
from patchcore_cli.errors import ImageError, PatchcoreError
from patchcore_cli.files import version_of
from patchcore_cli.images.decode import read_image
from patchcore_cli.parallel import ordered_map
from patchcore_cli.render.records import Record, as_record
from patchcore_cli.service.inbox import Inbox, Job
from patchcore_cli.service.journal import Entry, Journal
from patchcore_cli.service.live_model import LiveModel
from patchcore_cli.service.sorter import (
    VERDICTS,
    Sorter,
    create_verdict_directories,
    remove_unfinished_copy,
)
from patchcore_cli.service.tree import DirectoryTree

log = logging.getLogger(__name__)

BATCH_SIZE = 8  # Files for each thread between two checks of the model file.
IDLE_INTERVAL = 0.02  # Seconds.
LOST_WRITE = (
    "the file was overwritten or removed before this write could be read whole; "
    "give each image its own name"
)
LOST_EVENTS = (
    "the inotify queue overflowed, so overwritten or removed files may have no line; "
    "raise fs.inotify.max_queued_events"
)


@dataclass(frozen=True)
class Watcher:
    input_directory: Path
    live: LiveModel
    output_directory: Path | None
    """The parent of the verdict directories, if images are moved."""
    settle: float
    thread_count: int

    def generate_records(self, stop: threading.Event) -> Iterator[Record]:
        """Yield records until `stop` is set, starting with the files that are already there."""
        with ExitStack() as stack:
            key = f"{path_key(self.input_directory)}-{path_key(self.live.path)}"
            journal = self._open_journal(cache_folder() / "watched" / key, stack)
            excluded_directories = []
            if self.output_directory:
                excluded_directories = create_verdict_directories(
                    self.input_directory, self.output_directory
                )
            yield from self._recover_records(journal)
            tree = DirectoryTree(self.input_directory.resolve(), excluded_directories)
            stack.callback(tree.close)
            inbox = Inbox(tree, journal.load_entries(), self.settle)
            sorter = None
            if self.output_directory:
                sorter = Sorter(inbox, self.input_directory, self.output_directory, key)
            stack.enter_context(inbox.run_in_background())
            log.info("watching %s", self.input_directory)
            while not stop.is_set():
                self.live.refresh()
                if jobs := inbox.get_jobs(BATCH_SIZE * self.thread_count):
                    yield from self._run_jobs(jobs, inbox, journal, sorter)
                else:
                    stop.wait(IDLE_INTERVAL)
                if sorter:
                    sorter.retry_failed_moves()
                journal.save_entries(inbox.pop_unsaved_entries())
            yield from self._run_jobs(inbox.get_replaced_jobs(), inbox, journal, sorter)

    def _open_journal(self, path: Path, stack: ExitStack) -> Journal:
        try:
            stack.enter_context(FileLock(path.with_suffix(".lock"), blocking=False))
        except Timeout:
            message = f"{self.input_directory} is watched with this model already"
            raise PatchcoreError(message) from None
        return stack.enter_context(closing(Journal(path)))

    def _recover_records(self, journal: Journal) -> Iterator[Record]:
        """Finish the move during which the previous process ended."""
        for name, entry, records in journal.load_unprinted_records():
            source = self.input_directory / name
            if version_of(source) == entry.version:
                remove_unfinished_copy(source, Path(records[0]["moved_to"]))
            else:
                yield from records
            journal.save_entries({name: None})

    def _run_jobs(
        self, jobs: Sequence[Job], inbox: Inbox, journal: Journal, sorter: Sorter | None
    ) -> Iterator[Record]:
        scored = ordered_map(self._score_job, jobs, self.thread_count)
        for job, (results, is_decodable) in zip(jobs, scored, strict=True):
            outcome = inbox.finish_job(job, is_decodable)
            if outcome is None:
                continue
            if outcome == "lost":
                error = ImageError(LOST_WRITE if job.name else LOST_EVENTS)
                results = [self.live.detector.failed(self.input_directory / job.name, error)]
            for result in results:
                self.live.note(result)
            records: list[Record] = [as_record(result) for result in results]
            if sorter and outcome != "lost":
                records = _move_file(job, records, journal, sorter)
            yield from records
            journal.save_entries(inbox.pop_unsaved_entries(job.name))

    def _score_job(self, job: Job) -> tuple[list[Result], bool]:
        """Return the results, and whether the content could be decoded."""
        path = self.input_directory / job.name
        detector = self.live.detector
        if job.snapshot is None or (job.write.is_replaced and not job.snapshot.has_content):
            return [], False
        if job.snapshot.is_video:
            results = list(detector.score_many([path]))
            return results, all(result.verdict != "error" for result in results)
        pixels = None
        try:
            pixels = read_image(job.snapshot.data if job.snapshot.has_content else path)
            return [replace(detector.score(pixels), path=str(path))], True
        except ImageError as error:
            return [detector.failed(path, error)], pixels is not None


def _move_file(job: Job, records: list[Record], journal: Journal, sorter: Sorter) -> list[Record]:
    """Return the records, with `moved_to` if the move succeeded."""
    snapshot = job.snapshot
    assert snapshot is not None

    def add_target(target: Path) -> list[Record]:
        return [{**record, "moved_to": str(target)} for record in records]

    def save_records(target: Path) -> None:
        journal.save_entries({job.name: Entry(snapshot.version)}, add_target(target))

    verdict = max((record["verdict"] for record in records), key=VERDICTS.index)
    target = sorter.move_file(job.name, snapshot, verdict, save_records)
    return add_target(target) if target else records
