"""Reading a checkpoint's tensors, and the pickled values in one that torchtitan wrote."""

import io
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.checkpoint.filesystem import FileSystem

from torchtitan_packing.data.migrate.torchtitan import dataset_states
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import filesystem_of, is_url
from torchtitan_packing.training.checkpoint.folder import RunState, read_metadata, tensor_folders, unpickle

_NOT_WEIGHTS = ("optimizer.", "lr_scheduler.", "dataloader.", "train_state.")


def stored_entries(checkpoint: Path) -> dict[str, Any]:
    """PyTorch's index of the checkpoint and of its frozen weights."""
    indexes = [read_metadata(folder).state_dict_metadata for folder in tensor_folders(checkpoint)]
    return {name: entry for index in indexes for name, entry in index.items()}


def stored_weights(checkpoint: Path) -> dict[str, TensorStorageMetadata]:
    """torchtitan's older releases also stored `freqs_cis`, a table that the model computes for itself."""
    return {
        name: entry
        for name, entry in stored_entries(checkpoint).items()
        if isinstance(entry, TensorStorageMetadata) and not name.startswith((*_NOT_WEIGHTS, "freqs_cis"))
    }


def check_weights_fit(checkpoint: Path, weights: dict[str, Tensor]) -> None:
    """Loading alone would pass over a layer that the model lacks without a word."""
    stored = {name: list(entry.size) for name, entry in stored_weights(checkpoint).items()}
    wanted = {name: list(weight.shape) for name, weight in weights.items()}
    for name in wanted | stored:
        if stored.get(name) != wanted.get(name):
            raise UserError(
                f"{checkpoint} holds another model: {name} is {stored.get(name, 'absent')} there, and "
                f"{wanted.get(name, 'absent')} here. Use the [model] settings and the tokenizer that it was "
                "trained with, or another job.dump_folder for a new run."
            )


class _Downloads(FileSystem):
    def __init__(self, checkpoint: Path) -> None:
        self.filesystem, self.folder = filesystem_of(checkpoint)

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Any:
        with self.filesystem.open(f"{self.folder}/{path.name}", mode, cache_type="none") as stream:
            yield stream


class _Reader(dcp.FileSystemReader):
    """Reads the metadata once, without running code. From a bucket, each shard takes one request."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(str(checkpoint))
        self.checkpoint = checkpoint
        self.metadata = read_metadata(checkpoint)
        if is_url(checkpoint):
            self.fs = _Downloads(checkpoint)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def _slice_file(self, file: Any, sinfo: Any) -> Any:
        shard = super()._slice_file(file, sinfo)
        return io.BytesIO(shard.read(sinfo.length)) if is_url(self.checkpoint) else shard


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        try:
            self.original_state_dict[name] = torch.load(value, weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{name} is no plain value, and loading it could run code") from None


def _readers(checkpoint: Path) -> dict[str, _Reader]:
    """The reader of each value, which is either in the checkpoint or among its frozen weights."""
    readers = map(_Reader, tensor_folders(checkpoint))
    return {name: reader for reader in readers for name in reader.metadata.state_dict_metadata}


def load_into(checkpoint: Path, tensors: dict[str, Tensor]) -> None:
    """Fills `tensors` in place. Each rank reads its own shards, with no collective."""
    readers = _readers(checkpoint)
    for reader in dict.fromkeys(readers[name] for name in tensors):
        _read(reader, {name: tensor for name, tensor in tensors.items() if readers[name] is reader})


def _read(reader: _Reader, values: dict[str, Any]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # as no_dist asks
            dcp.load(values, storage_reader=reader, planner=_Planner(), no_dist=True)
    except dcp.CheckpointException as error:
        raise UserError(f"Loading {reader.checkpoint} failed: {root_cause(error)}.") from None


def root_cause(error: dcp.CheckpointException) -> str:
    """The first line of the first rank's own error."""
    return str(next(iter(error.failures.values()))[0]).partition("\n")[0]


class SavedWeights(Mapping[str, Tensor]):
    """A checkpoint's weights by name. Each is read when it is asked for, and not kept."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.entries = stored_weights(checkpoint)
        self._readers = _readers(checkpoint)

    def __getitem__(self, name: str) -> Tensor:
        weight = torch.empty(self.entries[name].size, dtype=self.entries[name].properties.dtype)
        _read(self._readers[name], {name: weight})
        return weight

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def _values(checkpoint: Path, pattern: str) -> dict[str, Any]:
    keys = read_metadata(checkpoint).state_dict_metadata
    values = {key: None for key in keys if re.fullmatch(pattern, key)}
    _read(_Reader(checkpoint), values)
    return values


def torchtitan_state(checkpoint: Path) -> RunState:
    values = _values(
        checkpoint, r"train_state\.(step|ntokens_seen)|lr_scheduler\.last_epoch|dataloader\.world_size"
    )
    step = values.get("train_state.step", 0)
    return RunState(
        step=step,
        schedule_step=values.get("lr_scheduler.last_epoch", step),
        # torchtitan counts one rank's tokens.
        tokens_seen=values.get("train_state.ntokens_seen", 0) * values.get("dataloader.world_size", 1),
    )


def torchtitan_dataset_states(checkpoint: Path) -> list[dict[str, Any]]:
    """The state of each torchtitan rank's dataset, in rank order; of each worker's, where it had workers."""
    pickles = _values(checkpoint, r"dataloader\.dp_rank_\d+")
    states = []
    for rank in range(len(pickles)):
        states += dataset_states(unpickle(pickles[f"dataloader.dp_rank_{rank}"]))
    return states
