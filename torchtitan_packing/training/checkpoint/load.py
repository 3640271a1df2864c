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
from torchtitan_packing.storage import files_in, is_url, read
from torchtitan_packing.storage.locations import in_parallel
from torchtitan_packing.training.checkpoint.folder import RunState, read_metadata, tensor_folders, unpickle

# torchtitan's older releases also stored `freqs_cis`, a table that the model computes for itself.
_NOT_WEIGHTS = ("optimizer.", "lr_scheduler.", "dataloader.", "train_state.", "freqs_cis")
_BYTES_AT_ONCE = 1 << 28


class _Reader(dcp.FileSystemReader):
    """Reads the metadata once, and without running code."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(str(checkpoint))
        self.checkpoint = checkpoint
        self.metadata = read_metadata(checkpoint)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata


class _Fetched(FileSystem):
    """Stands in for every file of a checkpoint with the one shard that is to be loaded next."""

    shard = b""

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Any:
        yield io.BytesIO(self.shard)


class _BucketReader(_Reader):
    """Fetches shards in parallel, with one request for each, and from one version of each file."""

    def __init__(self, checkpoint: Path) -> None:
        self._versions = files_in(checkpoint)
        super().__init__(checkpoint)
        self.fs = self._fetched = _Fetched()

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Any:
        for items in self._in_batches(plan.items):
            for item, shard in zip(items, in_parallel(self._fetch, items)):
                self._fetched.shard = shard
                super().read_data(dcp.LoadPlan([item]), planner).wait()
        self._fetched.shard = b""
        return super().read_data(dcp.LoadPlan([]), planner)

    def _in_batches(self, items: list[dcp.ReadItem]) -> Iterator[list[dcp.ReadItem]]:
        batch: list[dcp.ReadItem] = []
        size = 0
        for item in items:
            batch.append(item)
            size += self.storage_data[item.storage_index].length
            if size >= _BYTES_AT_ONCE:
                yield batch
                batch = []
                size = 0
        yield batch

    def _fetch(self, item: dcp.ReadItem) -> bytes:
        place = self.storage_data[item.storage_index]
        name = place.relative_path
        return read(
            self.checkpoint / name, place.offset, place.offset + place.length, self._versions.get(name)
        )

    def _slice_file(self, file: Any, sinfo: Any) -> Any:
        return file


def _reader(checkpoint: Path) -> _Reader:
    return _BucketReader(checkpoint) if is_url(checkpoint) else _Reader(checkpoint)


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        try:
            self.original_state_dict[name] = torch.load(value, weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{name} is no plain value, and loading it could run code") from None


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
    """A checkpoint's weights by name. Each is read when it is asked for, and not kept.

    The index is read once. It has an entry for each tensor and rank, so it can take hundreds of megabytes.
    """

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        readers = map(_reader, tensor_folders(checkpoint))
        self._readers = {name: reader for reader in readers for name in reader.metadata.state_dict_metadata}
        stored = {name: reader.metadata.state_dict_metadata[name] for name, reader in self._readers.items()}
        self.entries = {
            name: entry
            for name, entry in stored.items()
            if isinstance(entry, TensorStorageMetadata) and not name.startswith(_NOT_WEIGHTS)
        }

    def holds(self, name: str) -> bool:
        """Whether the checkpoint has this value, which need not be a weight."""
        return name in self._readers

    def check_fit(self, weights: Mapping[str, Tensor]) -> None:
        """Loading alone would pass over a layer that the model lacks without a word."""
        stored = {name: list(entry.size) for name, entry in self.entries.items()}
        wanted = {name: list(weight.shape) for name, weight in weights.items()}
        for name in wanted | stored:
            if stored.get(name) != wanted.get(name):
                raise UserError(
                    f"{self.checkpoint} holds another model: {name} is {stored.get(name, 'absent')} there, and "
                    f"{wanted.get(name, 'absent')} here. Use the [model] settings and the tokenizer that it was "
                    "trained with, or another job.dump_folder for a new run."
                )

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        """Fills `tensors` in place. Each rank reads its own shards, with no collective."""
        for reader in dict.fromkeys(self._readers[name] for name in tensors):
            _read(reader, {name: tensor for name, tensor in tensors.items() if self._readers[name] is reader})

    def __getitem__(self, name: str) -> Tensor:
        weight = torch.empty(self.entries[name].size, dtype=self.entries[name].properties.dtype)
        self.load_into({name: weight})
        return weight

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def _values(checkpoint: Path, pattern: str) -> dict[str, Any]:
    reader = _reader(checkpoint)
    values = {key: None for key in reader.metadata.state_dict_metadata if re.fullmatch(pattern, key)}
    _read(reader, values)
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
