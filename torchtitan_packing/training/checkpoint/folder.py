"""Checkpoints as files: finding them, checking them, and reading what they say of the run.

Nothing here needs a process group. docs/formats.md states the format.
"""

import hashlib
import io
import json
import logging
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, TypeAdapter
from torch.distributed.checkpoint import Metadata

from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import UNFINISHED, StorageError, is_url, names_in
from torchtitan_packing.storage.locations import in_parallel

logger = logging.getLogger(__name__)

FORMAT_VERSION = 4
INDEX_FILE = ".metadata"
STATE_FILE = "state.json"
CHECKSUM_FILE = "SHA256SUMS"
TOKENIZER_FOLDER = "tokenizer"
SET_ASIDE = "set-aside"
FROZEN_FOLDER = r"frozen-[0-9a-f]{8}"
# A tensor that marks a checkpoint as ours even when both of the files above are lost.
VERSION_KEY = "train_state.format_version"
# What PyTorch's `.metadata` and torchtitan's loader state are made of.
_HARMLESS = {
    "builtins": "set frozenset",
    "collections": "OrderedDict deque",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "torch": " ".join(["Size", *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype))]),
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
    "TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata _MEM_FORMAT_ENCODING",
}


@dataclass(frozen=True)
class GenerationDefaults:
    """What an export needs to make the model behave as it was trained."""

    adds_bos: bool | None = None
    """Whether documents begin with BOS. None where only a chat template wrote it, as it will at inference."""

    end_ids: tuple[int, ...] = ()
    """The tokens that end an answer or a tool call."""

    base_model: Annotated[dict[str, dict[str, Any]], Field(alias="first_model")] = field(default_factory=dict)
    """The config files of the pretrained model that the run began with, by name."""


@dataclass(frozen=True)
class FrozenWeights:
    """Names the weights that a checkpoint shares with the others of its run."""

    folder: Annotated[str, Field(pattern=f"^{FROZEN_FOLDER}$")] = field(compare=False)
    """The name of their folder, which lies beside the checkpoint."""

    digest: str
    """Their `shards_digest`."""


@dataclass(frozen=True, kw_only=True)
class RunState:
    """Everything in a checkpoint but its tensors. Fields that torchtitan does not store are None."""

    step: int = 0
    schedule_step: int = 0
    """Steps taken on the learning-rate schedule: `step`, unless one of the two was started afresh."""
    tokens_seen: int = 0
    global_batch_size: int | None = None
    seed: int | None = None
    model_name: str = "llama3"
    """Format 1 does not store this, because the Decoder was its only model."""
    model: dict[str, Any] | None = None
    """What `ModelSpec.describe` gave."""
    model_path: str | None = None
    """Where the run's first start read the architecture, unless that was a flavor."""
    computed_in: str | None = None
    """The dtype to which the forward pass rounded the weights. Earlier releases did not record it."""
    context_length: int | None = None
    tokenizer_path: str | None = None
    """Where the tokenizer came from. Since format 3, the checkpoint holds a copy."""
    tokenizer_fingerprint: str | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    """The run's `model.bos_token` and `model.eos_token`, if it set them."""
    chat_template: str | None = None
    generation_defaults: Annotated[GenerationDefaults | None, Field(alias="habits")] = None
    skipped: tuple[int, ...] = ()
    """The steps that `training.skip_data_steps` has passed over."""
    kept_steps: tuple[int, ...] = ()
    """Every step that `checkpoint.keep_steps` has ever listed, so that a restart without the key keeps them."""
    excluded: tuple[str, ...] = ()
    """The parts of `checkpoint.exclude_from_loading` that have already been left out once."""
    fine_tunes: bool = False
    """Whether the run began with the trained weights of another run's checkpoint."""
    expert_counts: tuple[tuple[int, ...], ...] = ()
    """Each router's tokens by expert in the last step, which the next step's balancing loss uses."""
    recent_steps: tuple[tuple[float, float], ...] = ()
    """The loss and the gradient norm of the last steps, against which a spike stands out."""
    split_sources: tuple[dict[str, Any], ...] = ()
    """The sources that `validation.fraction` has split, as `plan/split_sources.py` describes them."""
    best_after: int | None = None
    """If the step was saved only for being the best so far: the last step saved for another reason, or 0."""
    load_step: int = -1
    """The `checkpoint.load_step` that has already taken the run back."""
    derived: dict[str, Any] | None = None
    """The values that unset keys were given, by dotted key. Formats 1 and 2 have none."""
    steps_follow_data: bool = False
    """Whether `derived` has the steps that the epochs last, and the run ends when the data does."""
    frozen_weights: FrozenWeights | None = None
    """None if the checkpoint itself holds all weights."""
    data: dict[str, Any] | None = None
    """The loader's state after `step`. None in a weights-only checkpoint."""

    def restarted(self) -> "RunState":
        """The state of a new run that takes only this one's model and tokenizer."""
        return replace(
            self,
            step=0,
            schedule_step=0,
            tokens_seen=0,
            global_batch_size=None,
            seed=None,
            skipped=(),
            kept_steps=(),
            fine_tunes=self.fine_tunes or self.step > 0,
            expert_counts=(),
            recent_steps=(),
            split_sources=(),
            best_after=None,
            derived=None,
            steps_follow_data=False,
            data=None,
        )

    @property
    def format_version(self) -> int:
        """Version 4 adds only `frozen_weights`."""
        return FORMAT_VERSION if self.frozen_weights else 3

    def to_json(self) -> str:
        absent = None if self.frozen_weights else {"frozen_weights"}
        fields = _RUN_STATE.dump_python(self, by_alias=True, exclude=absent)
        return json.dumps({"format_version": self.format_version, **fields})


_RUN_STATE = TypeAdapter(RunState)


def step_folders(folder: Path) -> tuple[dict[int, Path], list[Path]]:
    """The checkpoints in `folder`, damaged or not, by rising step, and the leftovers of interrupted work.

    A leftover is marked as unfinished and has no manifest. Without the mark, a lost manifest is damage.
    """
    names = names_in(folder)
    marked = {name.removesuffix(UNFINISHED) for name in names if name.endswith(UNFINISHED)}
    found = {}
    leftovers = []
    for name in filter(re.compile(r"step-(0|[1-9][0-9]*)").fullmatch, names | marked):
        try:
            if name in marked:
                read_checksums(folder / name)
            found[int(name[5:])] = folder / name
        except FileNotFoundError:
            leftovers.append(folder / name)
        except StorageError:  # A failed request says nothing about the files.
            raise
        except ValueError:
            leftovers.append(folder / name)
    return dict(sorted(found.items())), leftovers


def checkpoints(folder: Path) -> dict[int, Path]:
    found, _ = step_folders(folder)
    if not found and (folder / SET_ASIDE).exists():
        raise UserError(
            f"All checkpoints of this run are in {folder / SET_ASIDE}. Move one back to resume from it, or move "
            "that folder away to start from step 1."
        )
    return found


def read_state(checkpoint: Path) -> RunState | None:
    """None for a checkpoint that another program wrote. The checkpoint must be undamaged."""
    if not (checkpoint / STATE_FILE).exists():
        return None
    state = json.loads((checkpoint / STATE_FILE).read_bytes())
    if (version := state.pop("format_version")) > FORMAT_VERSION:
        raise UserError(
            f"{checkpoint} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade torchtitan_packing."
        )
    return _RUN_STATE.validate_python(state)


def frozen_folder(checkpoint: Path, frozen: FrozenWeights) -> Path:
    """It is beside `checkpoint`, or beside what that links to, or where it was before it was set aside."""
    real = checkpoint.resolve()
    places = [checkpoint.parent, real.parent]
    if real.parent.parent.name == SET_ASIDE:
        places.append(real.parents[2])
    return next((place for place in places if frozen.folder in names_in(place)), real.parent) / frozen.folder


def tensor_folders(checkpoint: Path) -> list[Path]:
    """The checkpoint, and the folder of its frozen weights if it has one."""
    state = read_state(checkpoint)
    if state and state.frozen_weights:
        return [checkpoint, frozen_folder(checkpoint, state.frozen_weights)]
    return [checkpoint]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _HARMLESS.get(module, "").split():
            raise UserError(
                f"A pickle in the checkpoint names {module}.{name}, and loading it could run code"
            )
        return super().find_class(module, name)


def unpickle(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


def read_metadata(checkpoint: Path) -> Metadata:
    return unpickle((checkpoint / INDEX_FILE).read_bytes())


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def format_checksums(checksums: dict[str, str]) -> str:
    """Formats the list as `sha256sum` does. The state file comes last, so a truncated list is noticed."""
    names = sorted(checksums, key=lambda name: (name == STATE_FILE, name))
    return "".join(f"{checksums[name]}  {name}\n" for name in names)


def read_checksums(checkpoint: Path, required: str = STATE_FILE) -> dict[str, str]:
    text = (checkpoint / CHECKSUM_FILE).read_bytes().decode(errors="replace")
    checksums = {name: digest for digest, name in re.findall(r"([0-9a-f]{64})  ([\w. /-]+)\n", text)}
    if required not in checksums or format_checksums(checksums) != text:
        raise ValueError(f"{CHECKSUM_FILE} is cut short or changed")
    return checksums


def shards_digest(checksums: dict[str, str]) -> str:
    """Identifies a folder's tensors. It leaves out PyTorch's index, which differs in every save."""
    shards = {name: digest for name, digest in checksums.items() if name != INDEX_FILE}
    return hashlib.sha256(format_checksums(shards).encode()).hexdigest()


def frozen_checksums(folder: Path, frozen: FrozenWeights) -> dict[str, str]:
    checksums = read_checksums(folder, INDEX_FILE)
    if shards_digest(checksums) != frozen.digest:
        raise ValueError(f"{CHECKSUM_FILE} lists other weights than the run had")
    return checksums


def damage(
    checkpoint: Path, rank: int = 0, ranks: int = 1, known: dict[tuple[Path, str], str | None] | None = None
) -> str | None:
    """What is wrong with `rank`'s share of the files, or None if nothing is.

    Calls that are given the same `known` read frozen weights that their checkpoints share only once.
    """
    share = slice(rank, None, ranks)
    if problem := _problem_in(checkpoint, lambda: _check_own_files(checkpoint, share)):
        return problem
    state = read_state(checkpoint)
    frozen = state.frozen_weights if state else None
    if frozen is None:
        return None
    folder = frozen_folder(checkpoint, frozen)
    if not names_in(folder):
        return f"its frozen weights are missing, so copy the run's folder {frozen.folder} to {folder}"
    known = {} if known is None else known
    key = folder, frozen.digest
    if key not in known:
        known[key] = _problem_in(
            folder, lambda: _check_files(folder, frozen_checksums(folder, frozen), share)
        )
    return known[key] and f"in its frozen weights at {folder}, {known[key]}"


def _problem_in(folder: Path, check: Callable[[], None]) -> str | None:
    try:
        check()
    except FileNotFoundError as error:
        return f"{Path(error.filename or str(error)).name} is missing"
    except OSError as error:
        if is_url(folder):  # A failed request says nothing about the files.
            raise UserError(f"Cannot read {folder}: {error}") from None
        return f"{Path(error.filename or folder).name} cannot be read: {error.strerror}"
    except ValueError as error:
        return str(error)
    return None


def _check_own_files(checkpoint: Path, share: slice) -> None:
    if (checkpoint / CHECKSUM_FILE).exists() or (checkpoint / STATE_FILE).exists():
        checksums = read_checksums(checkpoint)
        state_file = {STATE_FILE: checksums.pop(STATE_FILE)}
        _check_files(checkpoint, checksums, share)
        _check_files(checkpoint, state_file, slice(None))  # Every rank goes on to read it.
    elif share.start == 0 and (problem := _damage_without_checksums(checkpoint)):
        raise ValueError(problem)


def _check_files(folder: Path, checksums: dict[str, str], share: slice) -> None:
    def check(name: str) -> None:
        if sha256(folder / name) != checksums[name]:
            raise ValueError(f"{name} does not match its checksum")

    in_parallel(check, list(checksums)[share])


def _damage_without_checksums(checkpoint: Path) -> str | None:
    content = (checkpoint / INDEX_FILE).read_bytes()
    try:
        metadata = unpickle(content)
        extents = [(part.relative_path, part.offset + part.length) for part in metadata.storage_data.values()]
    except UserError:
        raise
    except Exception:  # A broken pickle can raise anything.
        return ".metadata is cut short or changed"
    if VERSION_KEY in metadata.state_dict_metadata:
        return f"{STATE_FILE} and {CHECKSUM_FILE} are missing"
    for name, size in dict(sorted(extents)).items():
        if (checkpoint / name).stat().st_size < size:
            return f"{name} is cut short"
    return None


def require_whole(checkpoint: Path, check: Callable[[Path], str | None] = damage) -> Path:
    if problem := check(checkpoint):
        raise UserError(f"The checkpoint {checkpoint} is damaged: {problem}. Choose another.")
    return checkpoint


def choose_checkpoint(
    found: dict[int, Path], step: int | None = None, check: Callable[[Path], str | None] = damage
) -> Path | None:
    """The checkpoint of `step`, or else the newest complete one in `found`. None only if `found` is empty."""
    if step is not None:
        if step not in found:
            steps = ", ".join(map(str, found)) or "none"
            raise UserError(f"There is no checkpoint step-{step}. The steps that are saved: {steps}.")
        return require_whole(found[step], check)
    problems: list[tuple[Path, str]] = []
    for checkpoint in reversed(found.values()):
        if (problem := check(checkpoint)) is None:
            for passed_over, problem in problems:
                logger.warning("Passing over the damaged checkpoint %s: %s.", passed_over, problem)
            return checkpoint
        problems.append((checkpoint, problem))
    if problems:
        listed = "; ".join(f"{checkpoint.name}: {problem}" for checkpoint, problem in problems)
        raise UserError(
            f"Every checkpoint in {problems[0][0].parent} is damaged ({listed}). "
            "Restore one, or move them away to start from step 1."
        )
    return None


def checked_state(checkpoint: Path) -> RunState | None:
    """The checkpoint's state, if that file is intact. The weights, which may be very large, are not checked."""
    try:
        expected = read_checksums(checkpoint)[STATE_FILE]
        is_intact = sha256(checkpoint / STATE_FILE) == expected
    except FileNotFoundError:
        return None
    except StorageError:  # A failed request says nothing about the files.
        raise
    except (OSError, ValueError):
        return None
    return read_state(checkpoint) if is_intact else None


def saved_states(folder: Path) -> dict[int, tuple[Path, RunState]]:
    """Each checkpoint in `folder` that has an intact state, by rising step."""
    found = checkpoints(folder).items()
    return {step: (path, state) for step, path in found if (state := checked_state(path))}
