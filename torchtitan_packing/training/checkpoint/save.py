"""Saving. A checkpoint's files are written once, and it counts from the moment that its manifest is written."""

import hashlib
import io
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from torchtitan_packing import compat
from torchtitan_packing.config.sections import Checkpoint
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import (
    UNFINISHED,
    briefly,
    check_claim,
    create,
    files_under,
    mark,
    move,
    names_in,
    remove,
)
from torchtitan_packing.training.checkpoint.best import steps_to_keep
from torchtitan_packing.training.checkpoint.folder import (
    CHECKSUM_FILE,
    FROZEN_FOLDER,
    INDEX_FILE,
    SET_ASIDE,
    STATE_FILE,
    TOKENIZER_FOLDER,
    VERSION_KEY,
    FrozenWeights,
    RunState,
    checked_state,
    format_checksums,
    frozen_checksums,
    read_checksums,
    read_metadata,
    sha256,
    shards_digest,
    step_folders,
)
from torchtitan_packing.training.checkpoint.load import root_cause
from torchtitan_packing.training.distributed.ranks import PATIENCE, Ranks, SharedError, hang_up, new_cpu_group

logger = logging.getLogger(__name__)

_PAUSES = (0.5, 2.0)
"""Seconds before each repeat of a failed save. In a bucket, each request has had its own retries by then."""


def saved_once(model: nn.Module) -> set[str]:
    """The names of the parameters that a run saves once. Each checkpoint has the model's other tensors.

    These are the frozen ones, if they are most of the model. Otherwise a checkpoint that stands alone is
    worth more than the space.
    """
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if not weight.requires_grad}
    total = sum(weight.numel() for weight in model.parameters())
    return set(sizes) if 2 * sum(sizes.values()) > total else set()


class _Hashed(io.RawIOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.digest = hashlib.sha256()

    def write(self, content: Any) -> int:
        self.digest.update(content)
        return self.stream.write(content)

    def tell(self) -> int:
        return self.stream.tell()


class _NewFiles(FileSystem):
    """Writes each file under its final name, and takes its checksum on the way."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.checksums = dict[str, str]()

    @contextmanager
    def create_stream(self, path: Any, mode: str = "wb") -> Any:
        name = str(path).removesuffix(".tmp")
        with create(self.checkpoint / name) as stream:
            yield (hashed := _Hashed(stream))
        self.checksums[name] = hashed.digest.hexdigest()

    def write_manifest(self) -> None:
        with create(self.checkpoint / CHECKSUM_FILE) as manifest:
            manifest.write(format_checksums(self.checksums).encode())
        with suppress(OSError):  # The manifest is what counts, and the next save clears the mark.
            self.checkpoint.with_name(self.checkpoint.name + UNFINISHED).unlink()

    def exists(self, path: Any) -> bool:
        return False

    def rename(self, path: Any, new_path: Any) -> None:
        pass


class _Writer(dcp.FileSystemWriter):
    def __init__(self, files: _NewFiles, **options: Any) -> None:
        super().__init__(".", sync_files=False, **options)
        self.fs = files

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save hides a full disk behind a failed assertion of its own.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


class Saver:
    """Saves one checkpoint at a time, on a process group of its own so that a thread can do it."""

    def __init__(
        self,
        folder: Path,
        settings: Checkpoint,
        ranks: Ranks,
        step: int,
        tokenizer_files: dict[str, bytes],
        upload_metrics: Callable[[], bool],
        metrics_folder: Path,
        saved_steps: Iterable[int],
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.tokenizer_files = tokenizer_files
        self.upload_metrics = upload_metrics
        self.metrics_folder = metrics_folder
        self.steps = {saved for saved in saved_steps if saved <= step}
        """The steps of this run that were saved when the job began, and those whose save has begun since."""
        self.ranks = replace(ranks, group=new_cpu_group(PATIENCE))
        self.last_step = step
        """The last step whose save has begun."""
        self._saved_step = step
        """The last step whose save has succeeded."""
        self._frozen: FrozenWeights | None = None
        """The frozen weights that this job has saved."""
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._stager: DefaultStager | None = None
        self._staged: Any = None
        """Held until the next save, so that this thread, which has the rank's GPU, is the one to unpin it."""

    def save(
        self,
        tensors: dict[str, Tensor],
        state: RunState,
        once: Set[str] = frozenset(),
        deletes_old: bool = True,
    ) -> None:
        """`once` names the frozen ones of `tensors`. `state` names the frozen weights that the job loaded."""
        self.wait()
        self.last_step = state.step
        self.steps.add(state.step)
        with self._failing_together():
            contents = {name: tensor.detach() for name, tensor in tensors.items()}
            frozen = {name: contents.pop(name) for name in tensors if name in once}
            state = replace(state, frozen_weights=(self._frozen or state.frozen_weights) if frozen else None)
            if self._is_saved(state.frozen_weights, set(frozen)):
                frozen = {}
            # Frozen weights are written at once, since staging them would take the model's size on the host.
            if frozen or self.settings.async_mode == "disabled":
                self._write(contents, frozen, state, deletes_old)
            else:
                self._stage(contents)
                self._writing = self._thread.submit(self._write, self._staged, {}, state, deletes_old)

    def wait(self) -> None:
        """Waits for the save in the background, and raises its error."""
        writing = self._writing
        self._writing = None
        if writing is not None:
            writing.result()

    def failure(self) -> BaseException | None:
        """The error of the save in the background, if it has ended with one."""
        return self._writing.exception() if self._writing and self._writing.done() else None

    def close(self) -> None:
        self._thread.shutdown()
        if self._stager is not None:
            self._stager.close()

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """After an error that only this rank has seen, the others must not wait for it."""
        try:
            yield
        except SharedError:
            raise
        except BaseException:
            hang_up(self.ranks.group)
            raise

    def _is_saved(self, frozen: FrozenWeights | None, names: Set[str]) -> bool:
        if not names:
            return False
        return self.ranks.from_first(lambda: self._holds(frozen, names))

    def _holds(self, frozen: FrozenWeights | None, names: Set[str]) -> bool:
        """Whether this run's folder still has every file of `frozen`, and those have exactly these tensors."""
        if frozen is None:
            return False
        folder = self.folder / frozen.folder
        try:
            checksums = frozen_checksums(folder, frozen)
            if checksums.keys() - names_in(folder) or sha256(folder / INDEX_FILE) != checksums[INDEX_FILE]:
                return False
            return read_metadata(folder).state_dict_metadata.keys() == names
        except (OSError, ValueError):  # In doubt, they are saved again.
            return False

    def _stage(self, contents: dict[str, Any]) -> None:
        """Copies the tensors to the host, into the memory of the last save where torch can."""
        self._staged = None
        if self._stager is None or not compat.stagers_are_reusable():
            pinned = self.settings.async_mode == "async_with_pinned_mem" and self.ranks.device.type == "cuda"
            self._stager = DefaultStager(
                StagingOptions(
                    use_pinned_memory=pinned,
                    use_shared_memory=False,
                    use_async_staging=False,
                    use_non_blocking_copy=False,
                )
            )
        self._staged = self._stager.stage(contents)

    def _write(
        self, contents: dict[str, Tensor], frozen: dict[str, Tensor], state: RunState, deletes_old: bool
    ) -> None:
        final = self.folder / f"step-{state.step}"
        started = time.monotonic()
        with self._failing_together():
            for pause in (*_PAUSES, None):
                try:
                    self._write_once(final, contents, frozen, state)
                    break
                except SharedError as error:
                    if pause is None:
                        raise self._give_up(final, error) from None
                    logger.warning("Saving %s failed: %s. It is tried again from memory.", final, error)
                    time.sleep(pause)
                if self._is_saved(self._frozen, set(frozen)):
                    frozen = {}  # That part has succeeded.
                    state = replace(state, frozen_weights=self._frozen)
        self._saved_step = state.step
        logger.info("Saved %s in %.1f s.", final, time.monotonic() - started)
        # A weights-only checkpoint is no successor to one that training can go on from.
        if self.ranks.rank == 0 and deletes_old and state.data is not None:
            self._delete_oldest(state.kept_steps)

    def _write_once(
        self, final: Path, contents: dict[str, Tensor], frozen: dict[str, Tensor], state: RunState
    ) -> None:
        ranks = self.ranks
        previous = self._saved_step
        frozen_files = None
        ranks.from_first(lambda: self._begin(final, previous))
        if frozen:
            frozen_files = self._write_tensors(self.folder / ranks.from_first(self._begin_frozen), frozen)
            self._frozen = FrozenWeights(frozen_files.checkpoint.name, shards_digest(frozen_files.checksums))
            state = replace(state, frozen_weights=self._frozen)
        scalars = {
            VERSION_KEY: torch.tensor(state.format_version),
            "train_state.step": torch.tensor(state.step),
            "train_state.ntokens_seen": torch.tensor(state.tokens_seen),
        }
        files = self._write_tensors(final, contents | scalars)
        ranks.from_first(lambda: self._publish(files, frozen_files, state, previous))

    def _give_up(self, final: Path, error: SharedError) -> SharedError:
        if self.ranks.rank == 0:
            with suppress(OSError, UserError), briefly():
                self._clear_leftovers(final)
        return SharedError(
            f"Saving {final} failed: {error}. Earlier checkpoints are unharmed. "
            "Make room or mend the folder, then start the same command again."
        )

    def _write_tensors(self, folder: Path, tensors: dict[str, Any]) -> _NewFiles:
        """Returns the files of all ranks."""
        ranks = self.ranks
        files = _NewFiles(folder)
        # Copying ahead takes a CUDA stream. In a new thread that is GPU 0's, and would cost every rank a
        # context there. Staged tensors are on the host already.
        options: dict[str, Any] = {} if self._stager is None else {"per_thread_copy_ahead": 0}
        with ranks.together():
            try:
                dcp.save(tensors, storage_writer=_Writer(files, **options), process_group=ranks.group)
            except dcp.CheckpointException as error:
                raise UserError(root_cause(error)) from None
        for checksums in ranks.gather(files.checksums):
            files.checksums |= checksums
        return files

    def _clear_leftovers(self, final: Path) -> dict[int, Path]:
        """Deletes what interrupted saves and deletions have left, and returns the checkpoints.

        Only `final` must be clear. Any other leftover that cannot be deleted keeps its mark, for the next save.
        """
        found, leftovers = step_folders(self.folder)
        check_claim(self.folder)
        if final in leftovers:
            remove(final)
        for name in names_in(self.folder):
            try:
                with briefly():
                    self._clear(self.folder / name, leftovers)
            except OSError as error:
                logger.warning("Could not delete a leftover in %s: %s.", self.folder, error)
        return found

    def _clear(self, entry: Path, leftovers: list[Path]) -> None:
        marked = self.folder / entry.name.removesuffix(UNFINISHED)
        if entry.name in (".saving", ".deleting"):  # of earlier releases
            remove(entry)
        elif re.fullmatch(rf"step-\d+\{UNFINISHED}", entry.name):
            if marked in leftovers:
                remove(marked)
            entry.unlink()
        elif re.fullmatch(rf"{FROZEN_FOLDER}\{UNFINISHED}", entry.name):
            # Frozen weights with a manifest are never deleted, as a checkpoint anywhere may need them.
            if CHECKSUM_FILE not in names_in(marked):
                remove(marked)
            entry.unlink()

    def _begin(self, final: Path, previous: int) -> None:
        if final in self._clear_leftovers(final).values():
            self._set_aside([final], previous)
        mark(final)

    def _begin_frozen(self) -> str:
        name = f"frozen-{uuid.uuid4().hex[:8]}"
        mark(self.folder / name)
        return name

    def _publish(self, files: _NewFiles, frozen: _NewFiles | None, state: RunState, previous: int) -> None:
        final = files.checkpoint
        if unseen := files.checksums.keys() - names_in(final):
            raise UserError(f"rank 0 cannot see {min(unseen)}; all ranks must share the checkpoint folder")
        small = {f"{TOKENIZER_FOLDER}/{name}": content for name, content in self.tokenizer_files.items()}
        for name, content in (small | {STATE_FILE: state.to_json().encode()}).items():
            with files.create_stream(name) as stream:
                stream.write(content)
        # A resume should find the metrics up to its checkpoint, but the checkpoint does not depend on them.
        has_metrics = self.upload_metrics()
        found, _ = step_folders(self.folder)
        check_claim(self.folder)
        if frozen:
            frozen.write_manifest()
        # Checkpoints beyond the one that this run came from would otherwise win the next resume.
        self._set_aside([path for step, path in found.items() if step > previous], previous)
        files.write_manifest()
        if not has_metrics:
            self.upload_metrics()

    def _set_aside(self, later: list[Path], step: int) -> None:
        if later:
            place = self.folder / SET_ASIDE / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
            for path in reversed(later):
                move(path, place / path.name)
            names = ", ".join(path.name for path in later)
            logger.warning("Moved %s to %s: this run went on from step %d.", names, place, step)

    def _delete_oldest(self, kept_steps: tuple[int, ...]) -> None:
        if self.settings.keep_latest_k == 0:
            return
        try:
            found, _ = step_folders(self.folder)
            ours = [path for step, path in found.items() if step not in kept_steps and _is_all_ours(path)]
            once_best = []
            best = set()
            if self.settings.keep_best:  # Only a complete checkpoint can take the place of the best one.
                once_best = [path for path in ours if _is_saved_only_as_best(path)]
                best = {
                    found[max(found)],
                    *(found[step] for step in steps_to_keep(self.metrics_folder, found)),
                }
            regular = [path for path in ours if path not in once_best]
            old = [path for path in regular[: -self.settings.keep_latest_k] + once_best if path not in best]
            for path in old:
                marker = mark(path)  # A kill from here on leaves a leftover, and not a damaged checkpoint.
                (path / CHECKSUM_FILE).unlink()
                remove(path)
                marker.unlink()
        except OSError as error:
            logger.warning("Could not delete an old checkpoint in %s: %s.", self.folder, error)


def _is_saved_only_as_best(checkpoint: Path) -> bool:
    state = checked_state(checkpoint)
    return state is not None and state.best_after is not None


def _is_all_ours(checkpoint: Path) -> bool:
    """Whether the folder holds exactly the files that its manifest lists. In doubt, it does not."""
    try:
        listed = {CHECKSUM_FILE, *read_checksums(checkpoint)}
        return not os.path.islink(str(checkpoint)) and set(files_under(checkpoint)) == listed
    except (OSError, ValueError):
        return False
