"""The stateful dataset of packed rows."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.migrate import states as older_states
from torchtitan_packing.data.migrate.torchtitan import from_torchtitan
from torchtitan_packing.data.objects import as_tokenizer, complete_mix
from torchtitan_packing.data.open import DataSettings, SourceOpener
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.matching import pins_of
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.resume import resume
from torchtitan_packing.data.order.start import start_state
from torchtitan_packing.data.order.state import (
    VERSIONS_READ_AS_THEY_ARE,
    LoaderState,
    SourceState,
    with_lanes,
)
from torchtitan_packing.data.packing.collate import SameKeys
from torchtitan_packing.data.packing.rows import Row, Tensors, row_tensors
from torchtitan_packing.data.packing.settings import LossReduction, PackingConfig
from torchtitan_packing.data.sources.applying import refuse_idle_settings
from torchtitan_packing.data.sources.records import Counts, total_counts
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.data.sources.source import Reopen, Source
from torchtitan_packing.errors import UserError

MOST_TOKENS_UNSEEN = 1 << 30
"""How far a rank's look at the other ranks' lanes may fall behind. It is a minute or two of tokenizing."""


class HuggingFaceTextDataset(IterableDataset):
    """Rows `({"input": [T], "seq_lens": [T]}, labels [T])`; rank r of W gets rows r, r + W, … of one stream.

    Making a dataset only lists its files. They are tokenized by `prepare`, or else for the first row.

    Iterating goes on from the current state. Once an iteration has reached the end of finite data, the next
    one starts from the beginning, also after its state is loaded. Where accelerate shares out the rows, it is
    given those of all ranks. Under accelerate, an unset `share_prefixes` is `off` unless a state says otherwise.

    Args:
        dataset_name: a registered name, a file, folder, glob or URL, a token store, a hub id, or a dataset
            of the `datasets` library.
        dataset_path: where the data lives, in place of a registered name's own path.
        tokenizer: a `HuggingFaceTokenizer`, or a tokenizer of transformers.
        infinite: repeat the data without end.
        mix: several weighted sources, in place of `dataset_name`, `dataset_path` and `read_options`.
        epochs: the passes over each source, unless `infinite`.
        stage: a state of a lower stage loads although the mix, `seq_len` or packing has changed.
        vocab_size: token ids at or beyond it are refused.
        state: a `state_dict` to go on from. Files that have not changed since are not read for their checksums.
        loss_reduction: `record` divides each record's loss weights by its number of targets.
        read_options: the keys of `[data]`, such as `text_column` or `split`.
    """

    _is_read_by_worker: torch.Tensor | None = None
    """In shared memory: whether a `DataLoader` worker has gone on from this process's state."""

    def __init__(
        self,
        dataset_name: Any,
        dataset_path: str | os.PathLike[str] | None,
        tokenizer: Any,
        seq_len: int = 2048,
        dp_rank: int = 0,
        dp_world_size: int = 1,
        infinite: bool = False,
        *,
        packing: PackingConfig = PackingConfig(),  # noqa: B008 (it is frozen)
        mix: Sequence[SourceConfig] = (),
        epochs: int = 1,
        stage: int = 1,
        vocab_size: int | None = None,
        state: Mapping[str, Any] | None = None,
        loss_reduction: LossReduction = "token",
        **read_options: Any,
    ) -> None:
        if not 0 <= dp_rank < dp_world_size:
            raise UserError(
                f"dp_rank is {dp_rank}; it must be from 0 to below dp_world_size, {dp_world_size}."
            )
        options = ReadOptions(**read_options)
        if not mix:
            path = os.fspath(dataset_path) if dataset_path else None
            mix = [SourceConfig(dataset=dataset_name, dataset_path=path, **read_options)]
        mix = complete_mix(mix, options.cache_dir)
        passes = None if infinite else epochs
        settings = DataSettings(
            mix=mix,
            seq_len=seq_len,
            packing=packing,
            epochs=passes,
            stage=stage,
            loss_reduction=loss_reduction,
        )
        sources = SourceOpener().open(mix, pins_of(sources_in(state)))
        refuse_idle_settings(sources)
        tokenizer = tokenizer_of_stores(as_tokenizer(tokenizer), sources)
        self._begin(settings.with_sources(sources, tokenizer, vocab_size), dp_rank, dp_world_size)
        self._is_read_by_worker = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()
        if state:
            self.load_state_dict(state)

    @classmethod
    def of(
        cls, data: OpenData, dp_rank: int = 0, dp_world_size: int = 1, state: LoaderState | None = None
    ) -> "HuggingFaceTextDataset":
        """A dataset of sources that are already open, at its beginning or at a state that `resume` gave."""
        dataset = cls.__new__(cls)
        dataset._begin(data, dp_rank, dp_world_size, state)
        return dataset

    def _begin(
        self, data: OpenData, dp_rank: int, dp_world_size: int, state: LoaderState | None = None
    ) -> None:
        self.dp_rank = dp_rank
        self.dp_world_size = dp_world_size
        # A resumed run reads only some of the listed files, so the whole list is kept for the next state.
        self._listed = data
        self._set(data, state or start_state(data))
        self._has_loaded_state = state is not None
        self._epoch_calls: torch.Tensor | None = None
        """The number of calls of `set_epoch`, and the last one's epoch. Persistent workers share its memory."""
        self._calls_heeded = 0

    @property
    def data(self) -> OpenData:
        return self._engine.data

    @property
    def state(self) -> LoaderState:
        return replace(self._engine.state(), ended=self._ended)

    @property
    def seq_len(self) -> int:
        return self.data.seq_len

    @property
    def source_names(self) -> list[str]:
        return [source.name for source in self.data.sources]

    @property
    def epoch(self) -> int:
        """That of `set_epoch`, or of the state that was loaded."""
        return self.data.repeat

    def prepare(self) -> None:
        """Tokenizes and indexes the sources in global order. Processes that call this together share the work."""
        self._engine.prepare()

    def set_epoch(self, epoch: int) -> None:
        """Starts a pass in that epoch's own order. For the epoch in hand it does nothing, so a resume is exact.

        It may come before or after `load_state_dict`, and holds in both cases if the state's epoch is earlier.
        """
        if epoch < 0:
            raise UserError(f"set_epoch was given {epoch}; epochs count from 0.")
        if self._epoch_calls is None:
            self._epoch_calls = torch.zeros(2, dtype=torch.int64)
        self._epoch_calls.share_memory_().copy_(torch.tensor([self._epoch_calls[0] + 1, epoch]))
        self._go_to_epoch(int(epoch))

    def keep_documents_apart(self) -> None:
        """Turns an unset `share_prefixes` off, unless a state that was loaded has settled the rows."""
        packing = self.data.packing
        if packing.share_prefixes is None and not self._has_loaded_state:
            unshared = replace(self.data, packing=replace(packing, share_prefixes="off"))
            self._restart(unshared, 0 if self._ended else self._engine.position)

    def __iter__(self) -> Iterator[Tensors]:
        # Every worker would have to tokenize the same stream, and the batches would depend on how many
        # there are. So the first does it all.
        worker = get_worker_info()
        if worker is not None and worker.id > 0:
            return iter(())
        if (epoch := self._new_epoch()) is not None:
            self._go_to_epoch(epoch)
        if self._ended:
            self._restart(self.data)
        elif self._process != os.getpid():  # The engine's threads did not survive the fork.
            self._set(self.data, self.state)
        self._keep_rows_replayable()
        self._note_reader()
        if shared_out := _rows_shared_out(self):
            return self._rows(0, 1, shared_out)
        return self._rows(self.dp_rank, self.dp_world_size, 1)

    def state_dict(self) -> dict[str, Any]:
        if self._is_read_by_worker and get_worker_info() is None:
            raise UserError(
                "A DataLoader worker is reading its own copy of this dataset, so this copy's state is out of "
                "date. Use torchdata's StatefulDataLoader and save its state_dict(), or set num_workers=0."
            )
        return self.state.to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a state of any rank at any world size, or that of torchtitan's dataset on one rank."""
        if "token_buffer" in state_dict:
            self.load_torchtitan_state([state_dict])
        else:
            reopen = SourceOpener().reopen
            tokenizer = self._listed.tokenizer.as_recorded(_tokenizer_digest_in(state_dict))
            self._listed = replace(self._listed, tokenizer=tokenizer)
            self._set(*resume(self._listed, parse_state(self._listed, state_dict, reopen), reopen))
            self._has_loaded_state = True
        self._go_to_epoch(max(self._new_epoch() or 0, self.epoch))
        self._note_reader()

    def load_torchtitan_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Takes the dataset state of each of torchtitan's ranks, and logs where the data goes on."""
        if states and "fingerprint" in states[0]:  # torchtitan ran with the plug-in, so the state is ours
            return self.load_state_dict(states[0])
        tokenizer = tokenizer_of_stores(self._listed.tokenizer.as_verbatim(), self._listed.sources)
        self._listed = replace(self._listed, tokenizer=tokenizer)
        self._set(self._listed, from_torchtitan(self._listed, states))
        self._has_loaded_state = True

    def counts(self) -> list[Counts]:
        """What became of each source's records: of one epoch in global order, or else of those read so far."""
        return total_counts([self._engine.counts(self.state)])

    def __getstate__(self) -> dict[str, Any]:
        self._keep_rows_replayable()  # A spawned worker does not know who reads it.
        return self.__dict__ | {"_engine": (self.data, self.state)}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        self._set(*fields["_engine"])
        if self._is_read_by_worker is not None:  # A plain pickle or a deep copy has left shared memory.
            self._is_read_by_worker.share_memory_()

    def _set(self, data: OpenData, state: LoaderState) -> None:
        self._engine = RowEngine(data, state)
        self._ended = state.ended
        self._process = os.getpid()

    def _restart(self, data: OpenData, row: int = 0) -> None:
        if self._process == os.getpid():
            self._engine.close()
        self._set(data, replace(start_state(data), row=row))
        self._note_reader()

    def _keep_rows_replayable(self) -> None:
        """accelerate, and so a stock `Trainer`, resumes by skipping a number of batches.

        Nothing tells which release counted them, and earlier releases did not merge.
        """
        if accelerate_loader() is not None and _outermost(self) is not None:
            self.keep_documents_apart()

    def _note_reader(self) -> None:
        """Notes that this process's copy of the dataset is the one that is up to date."""
        if self._is_read_by_worker is not None:
            self._is_read_by_worker.fill_(get_worker_info() is not None)

    def _new_epoch(self) -> int | None:
        """That of a `set_epoch` since the last pass or load began, in this process or its parent."""
        calls, epoch = (0, 0) if self._epoch_calls is None else self._epoch_calls.tolist()
        is_new = calls > self._calls_heeded
        self._calls_heeded = calls
        return epoch if is_new else None

    def _go_to_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._restart(replace(self.data, repeat=epoch))

    def _rows(self, rank: int, ranks: int, multiple: int) -> Iterator[Tensors]:
        """Empty rows bring their number to a multiple of `multiple`: accelerate would repeat the first ones."""
        given = 0
        same_keys = SameKeys()
        known_engine = None
        expected: set[str] = set()
        while True:
            engine = self._engine
            data = engine.data
            # accelerate may join the batches of a round, by the keys of the first, so a round is made at once.
            rows = engine.rows(
                [engine.position + rank + n * ranks for n in range(multiple - given % multiple)]
            )
            if not rows[0] and given % multiple == 0 and not engine.has_rows_left():
                self._ended = True
                return
            made = [row_tensors(row, data.seq_len, data.packing, data.vocab_size) for row in rows]
            if engine is not known_engine:
                known_engine = engine
                expected = _expected_keys(engine)
            if "loss_weights" not in expected and any(map(_lies_beside_weights, rows)):
                expected.add("loss_weights")
            same_keys.give([inputs for inputs, _ in made], expected)
            for tensors in made:
                engine.position += ranks
                given += 1
                if ranks > 1 and data.epochs:
                    self._scout(ranks)
                yield tensors
                if self._engine is not engine:  # A state was loaded, or an epoch was set.
                    break

    def _scout(self, ranks: int) -> None:
        """The ranks do not talk to each other, so to end together each must find out where every lane ends.

        Left to the end, that work could outlast the timeout of a collective. Whoever sets the lanes accepts that.
        """
        engine = self._engine
        stop = engine.position - MOST_TOKENS_UNSEEN // self.seq_len
        if stop > 0 and engine.stage.lanes > 1 and self._listed.packing.lanes is None:
            engine.scout(range(max(stop - ranks, 0), stop))


def _expected_keys(engine: RowEngine) -> set[str]:
    """The optional keys that some row may need. Of a stream, only the settings tell."""
    data = engine.data
    feeds = engine.prepare().values()
    keys = set()
    has_weights = any(shard.weights() is not None for feed in feeds for shard in feed.whole.corpus.shards)
    if has_weights or data.loss_reduction == "record":
        keys.add("loss_weights")
    may_share = len(feeds) < len(data.sources) or any(feed.whole.counts.shared_tokens for feed in feeds)
    if may_share and data.packing.share_prefixes in ("merge", "tree"):
        keys.add("loss_weights")
    if may_share and data.packing.share_prefixes == "tree":
        keys.add("shared_lens")
    return keys


def _lies_beside_weights(row: Row) -> bool:
    """Whether the block or shard that a row comes from has weights."""
    return row.weights is not None and any(shard.weights() is not None for shard, *_ in row.spans)


def parse_state(listed: OpenData, stored: Mapping[str, Any], reopen: Reopen) -> LoaderState:
    """A stored state of any version in the current form."""
    if older_states.is_older(stored):
        return older_states.migrated(listed, stored, reopen)
    return LoaderState.from_dict(stored)


def sources_in(stored: Mapping[str, Any] | None) -> tuple[SourceState, ...]:
    """The sources that a stored state names. An older version tells none before it is converted."""
    if not stored or stored.get("version") not in VERSIONS_READ_AS_THEY_ARE:
        return ()
    return LoaderState.from_dict(stored).stage.known_sources


def _tokenizer_digest_in(stored: Mapping[str, Any]) -> str | None:
    if older_states.is_older(stored):
        with suppress(KeyError, TypeError, ValueError):  # The conversion names what is wrong.
            return json.loads(stored["fingerprint"])["tokenizer"]
    return next((source.identity.tokenizer for source in sources_in(stored)), None)


def tokenizer_of_stores(tokenizer: HuggingFaceTokenizer, sources: Iterable[Source]) -> HuggingFaceTokenizer:
    """The tokenizer as the first token store read it, so that the other sources get ids of the same kind."""
    return tokenizer.as_recorded(next(filter(None, (source.tokenizer_digest for source in sources)), None))


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state from those of all ranks, which any rank can load at any world size."""
    states = list(states)
    if any(state["row"] != states[0]["row"] for state in states):
        raise UserError("Loader states merge only after every rank has drawn equally many rows.")
    if older_states.is_older(states[0]):
        return older_states.merged(states)
    return with_lanes(states[0], (state["lanes"] for state in states))


def accelerate_loader() -> Any:
    """The loader of accelerate that this process is iterating, or None. Forked workers inherit the answer."""
    state = sys.modules.get("accelerate.state")
    return state and state.GradientState().active_dataloader


def may_wrap(outer: Any, inner: Any, attribute: str) -> bool:
    """False only if following `attribute` from `outer` leads to another object of `inner`'s class."""
    while outer is not inner and hasattr(outer, attribute):
        outer = getattr(outer, attribute)
    return outer is inner or not isinstance(outer, type(inner))


def _outermost(dataset: IterableDataset) -> IterableDataset | None:
    """What this worker, or else accelerate's loader, is reading, if that may be or wrap the dataset."""
    outer = getattr(get_worker_info() or accelerate_loader(), "dataset", None)
    return outer if isinstance(outer, IterableDataset) and may_wrap(outer, dataset, "dataset") else None


def _rows_shared_out(dataset: IterableDataset) -> int | None:
    """If accelerate shares out the dataset's rows among several processes, the rows of one round."""
    accelerate = sys.modules.get("accelerate.data_loader")
    loader = accelerate_loader()
    outer = _outermost(dataset)
    if not accelerate or outer is None:
        return None
    sharer: Any = outer
    if isinstance(outer, accelerate.IterableDatasetShard):
        processes = sharer.num_processes
    elif isinstance(loader, accelerate.DataLoaderDispatcher):
        sharer = loader
        processes = loader.state.num_processes
    else:
        return None
    if processes == 1:
        return None
    return (sharer.batch_size or 1) * (1 if sharer.split_batches else processes)
