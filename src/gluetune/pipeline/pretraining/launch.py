"""The start of a `pretrain` call: the folder is locked, the text is read, and the run starts or resumes."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gluetune.core.time_limit import TimeLimit
from gluetune.data.corpus.corpus import Corpus
from gluetune.data.corpus.reading import TextSource
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError, disk_full
from gluetune.files import is_disk_full, joint_digest
from gluetune.messages import log
from gluetune.pipeline.destination import Destination
from gluetune.pipeline.pretraining import text
from gluetune.pipeline.pretraining.arguments import PretrainArguments
from gluetune.pipeline.pretraining.job import PretrainingJob
from gluetune.runs.pretraining import PretrainingFolder, PretrainingRecord, TextSummary


class Finished(NamedTuple):
    record: PretrainingRecord
    resumed_from_step: int = 0


def launch(
    source: Any, args: PretrainArguments, table: TableOptions, destination: Destination, started: float
) -> Finished:
    """Pretrain on `source`, in this process or together with the others that torchrun started."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
        return _pretrain_into(destination, source, args, table, started)

    from gluetune.core import devices, distributed
    from gluetune.training.data_parallel import local_device, run_worker

    shared = args.shared.replace(device=local_device(args.shared.device))
    with distributed.process_group():
        if os.environ["RANK"] != "0":
            run_worker([], shared, devices.find_device(shared.device))  # Rank 0 broadcasts each batch.
            record, step = json.loads(distributed.broadcast())
            return Finished(PretrainingRecord.model_validate(record), step)
        log.info("%s processes share each step's rows.", os.environ["WORLD_SIZE"])
        local = args.model_copy(update={"shared": shared})
        record, step = finished = _pretrain_into(
            destination, source, local, table, started, data_parallel=True
        )
        distributed.broadcast()  # An empty message tells the workers that there are no more steps.
        distributed.broadcast(json.dumps([record.model_dump(mode="json"), step]).encode())
        return finished


def _pretrain_into(
    destination: Destination,
    source: Any,
    args: PretrainArguments,
    table: TableOptions,
    started: float,
    *,
    data_parallel: bool = False,
) -> Finished:
    out = _checked_folder(destination, source, args)
    opened = TextSource(source, table, args.documents, args.shared.data_dir)
    with out.training.claimed(), _explaining_a_full_disk(out):
        out.check_free(overwrite=destination.resume or destination.overwrite)
        earlier = _to_resume(out, args.identity()) if destination.resume else None
        if earlier and (finished := earlier.read()).status == "finished":
            with _corpus(opened, args, None, finished, out):
                log.info("%s is already finished.", out.path)
                return Finished(finished)
        resumed = earlier if earlier and earlier.training.checkpoint.exists() else None

        # This is where torch is first imported.
        from gluetune.pipeline.pretraining.run import run_pretraining
        from gluetune.pipeline.pretraining.start import find_checkpoint

        checkpoint = find_checkpoint(
            args
        )  # A wrong model is refused before the text, which may be long, is read.
        limit = TimeLimit(started, args.time_limit) if args.time_limit and not resumed else None
        stored = resumed.read() if resumed else None
        with (
            _corpus(opened, args, limit, stored, out) as (corpus, record),
            out.working(resumed=resumed) as work,
        ):
            for warning in record.warnings:  # A user may want to stop a long run at once.
                log.warning("%s", warning.message)
            work.write(record)
            job = PretrainingJob(args, corpus, record, out, work, started, data_parallel)
            return Finished(record, run_pretraining(job, checkpoint))


@contextmanager
def _corpus(
    source: TextSource,
    args: PretrainArguments,
    limit: TimeLimit | None,
    stored: PretrainingRecord | None,
    out: PretrainingFolder,
) -> Iterator[tuple[Corpus, PretrainingRecord]]:
    """Read the text, and yield it with a new record or with the `stored` one, whose inputs must match."""
    inputs = _network_inputs(args)
    for option, digest in stored.network_inputs.items() if stored else ():
        # The network holds its own copy, so an input that has since been deleted is not missed.
        if inputs.get(option, digest) != digest:
            raise _other_run(out, f"other contents in {getattr(args.network, option)}")
    with closing(text.new_corpus(source, args, limit)) as corpus:
        warnings = text.fill(corpus, source, args)
        if stored and stored.text.fingerprint != corpus.fingerprint:
            raise _other_run(out, "other text, or another --exclude")
        new = PretrainingRecord(
            request=args.identity(), text=_summary(corpus), network_inputs=inputs, warnings=warnings
        )
        yield corpus, stored or new


def _network_inputs(args: PretrainArguments) -> dict[str, str]:
    """Return a hash of each local file or model folder that an option of a new network names."""
    digests = {}
    for option, value in args.network or ():
        if isinstance(value, str) and os.path.exists(name := os.path.expanduser(value)):  # noqa: PTH110, PTH111
            path = Path(name)
            files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
            digests[option] = joint_digest(filter(Path.is_file, files))
    return digests


@contextmanager
def _explaining_a_full_disk(out: PretrainingFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        places = Path(f"{out.path}, or the copy of the text in {tempfile.gettempdir()} (TMPDIR),")
        raise disk_full(places, error, "repeat the command with --resume, and no --overwrite") from error


def _checked_folder(destination: Destination, source: Any, args: PretrainArguments) -> PretrainingFolder:
    """Return `--out`, unless writing there would lose an existing model or one of the inputs."""
    if destination.resume and destination.overwrite:
        raise UsageError("bad_option", "--resume keeps a run and --overwrite replaces it. Give one of them.")
    assert destination.out is not None
    out = PretrainingFolder(Path(destination.out).expanduser())
    for given in (source, None if args.network else args.model, args.validation, *args.exclude):
        if isinstance(given, str | os.PathLike) and os.path.exists(path := Path(given).expanduser()):  # noqa: PTH110
            out.training.check_is_not(path)
    out.check_free(overwrite=destination.resume or destination.overwrite)
    return out


def _to_resume(out: PretrainingFolder, request: dict[str, Any]) -> PretrainingFolder | None:
    """Return the folder's pretraining, or its unfinished replacement, whichever has the same options."""
    if out.replacement.exists() and out.replacement.read().request == request:
        return out.replacement
    if not out.exists():
        return None
    earlier = out.read().request
    for key in sorted(earlier.keys() | request.keys()):
        if (value := earlier.get(key)) != request.get(key):
            name = "--set" if key in ("options", "network") else flag(key)
            raise _other_run(out, f"no {name}" if value is None else f"{name} {value}")
    return out


def _other_run(out: PretrainingFolder, difference: str) -> UsageError:
    return UsageError(
        "other_run", f"{out.path} was started with {difference}. Repeat its command, or use --overwrite."
    )


def _summary(corpus: Corpus) -> TextSummary:
    return TextSummary(
        name=corpus.name,
        fingerprint=corpus.fingerprint,
        texts=len(corpus),
        held_out=len(corpus.held_out),
        overlapping=corpus.overlapping,
        excluded=corpus.excluded,
    )
