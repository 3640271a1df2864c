"""Opens the training data of all stages once, so that each stage can hand its open sources to the next."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.dataset import parse_state, sources_in, tokenizer_of_stores
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.migrate.torchtitan import from_torchtitan
from torchtitan_packing.data.open import DataSettings, RunOnce, SourceOpener
from torchtitan_packing.data.order import resume
from torchtitan_packing.data.order.matching import match_sources, pins_of
from torchtitan_packing.data.order.open_data import OpenData, check_tokenizer
from torchtitan_packing.data.order.start import start_state
from torchtitan_packing.data.order.state import LoaderState, SourceState
from torchtitan_packing.data.sources.applying import refuse_idle_settings
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import is_outage, unless_gone
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.checkpoint.load import torchtitan_dataset_states
from torchtitan_packing.training.plan import fractions, held_out
from torchtitan_packing.training.plan.defaults import Derived
from torchtitan_packing.training.plan.forecast import DataFacts
from torchtitan_packing.training.plan.held_out import FileSet, files_of, saved_files
from torchtitan_packing.training.plan.kept import TOKENS_OF_A_SET
from torchtitan_packing.training.plan.split_sources import remember
from torchtitan_packing.training.plan.stages import naming_stage, stage_requests
from torchtitan_packing.training.plan.values import Start

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    """The open sources of a plan's stages, and the place in them at which the run goes on."""

    sources: Mapping[SourceConfig, Source]
    """By their config without the weight."""

    tokenizer: HuggingFaceTokenizer
    vocab_size: int | None
    opener: SourceOpener = field(repr=False)
    saved: LoaderState | None = None
    is_preview: bool = False
    split: fractions.HeldOut | None = None
    """What `validation.fraction` applies to, if it is set."""

    def listed(self, settings: DataSettings) -> OpenData:
        """A stage's data with all its files, as if no stage had come before."""
        sources = [self.sources[source.unweighted] for source in settings.mix]
        data = settings.with_sources(sources, self.tokenizer, self.vocab_size)
        return replace(data, is_preview=self.is_preview)

    def saved_facts(self) -> DataFacts:
        """What is known before anything is measured."""
        if self.saved is None:
            return DataFacts()
        stage = self.saved.stage
        return DataFacts(saved_data_stage=stage.number, saved_sharing=stage.packing.share_prefixes)

    def going_on(
        self, settings: DataSettings, saved: LoaderState | None, log: logging.Logger = resume.logger
    ) -> tuple[OpenData, LoaderState]:
        """A stage's data and state after `saved`, which is a state of this stage or of the one before."""
        listed = self.listed(settings)
        if saved is None:
            return listed, start_state(listed)
        return resume.resume(listed, saved, self.opener.reopen, log)


def open_data(
    config: JobConfig,
    draft: Derived,
    start: Start,
    tokenizer: HuggingFaceTokenizer,
    vocab_size: int | None,
    run_once: RunOnce,
) -> tuple[TrainingData, dict[str, Source]]:
    """Lists the training data and the validation sets, and refuses any overlap. Nothing is tokenized."""
    # A stage that is over may have to be read once more, and only the config has its credentials.
    opener = SourceOpener(run_once, _sources_of_all_stages(config))
    fractions.check_not_raised(config.validation.fraction, start.state, start.resumes_data)
    stages = draft.stages
    pins = pins_of(sources_in(start.state.data if start.resumes_data else None))
    sources: dict[SourceConfig, Source] = {}
    for stage in stages:
        with naming_stage(stage.start_step):
            keys = [source.unweighted for source in stage.data.mix]
            sources.update(zip(keys, opener.open(keys, pins)))
    tokenizer = tokenizer_of_stores(tokenizer, sources.values())
    data = TrainingData(sources, tokenizer, vocab_size, opener)
    if start.resumes_data:
        data = replace(data, saved=_saved_state(data, stages[0].data, start))

    sets = {}
    if config.validation.enable:
        before = list(saved_files(data.saved.stage.known_sources if data.saved else ()))
        trained = None
        if draft.kept.is_of_earlier_release:
            trained = FileSet([*before, *(file for source in sources.values() for file in files_of(source))])
        sets = held_out.open_sets(config, opener, trained)
        apart = held_out.keep_apart(sources.values(), sets, before, held_out.sets_key(config))
        data = replace(data, sources=dict(zip(sources, apart)))
        for source in sets.values():
            check_tokenizer(source, tokenizer_of_stores(tokenizer, [source]))
    # A stage that is over may be the one that needed a setting, and an earlier release let any setting pass.
    if len(stages) == len(stage_requests(config)) and not draft.kept.is_of_earlier_release:
        refuse_idle_settings([*sources.values(), *sets.values()])
    data = _with_saved_orders(data, stages[0].data)
    if config.validation.fraction:
        data = with_held_out_sources(data, draft, start.state, sets)
    return data, sets


def with_held_out_sources(
    data: TrainingData, draft: Derived, state: RunState, named_sets: Mapping[str, Source]
) -> TrainingData:
    """Fills in `split`. The stages that are over count too, so that a resume scores the same sets."""
    config = draft.config
    saved = sources_in(state.data)
    sources = {}
    for key in dict.fromkeys(source.unweighted for source in _sources_of_all_stages(config)):
        if source := data.sources.get(key) or _open_unless_gone(key, data.opener, saved):
            [sources[key]] = held_out.keep_apart([source], named_sets, (), held_out.sets_key(config))
    tokenizer = tokenizer_of_stores(data.tokenizer, sources.values())
    settings = replace(draft.stages[0].data, mix=tuple(sources))
    opened = settings.with_sources(list(sources.values()), tokenizer, data.vocab_size)
    if state.data and saved:  # Each source gets the files that the run began with.
        _, matched = match_sources(opened, LoaderState.from_dict(state.data), True, data.opener.reopen)
        opened = replace(opened, sources=matched)
    return replace(data, split=fractions.HeldOut(opened, *remember(opened, state.split_sources)))


def _open_unless_gone(
    config: SourceConfig, opener: SourceOpener, saved: Sequence[SourceState]
) -> Source | None:
    try:
        return opener.open([config], pins_of(saved))[0]
    except UserError as error:
        if is_outage(error):
            raise
        logger.warning("The held-out records of %s are not scored. %s", config.name, error)
        return None


def with_held_out_sets(
    data: TrainingData, draft: Derived, named_sets: Mapping[str, Source], run_once: RunOnce
) -> dict[str, Source]:
    """The named sets, and then one for each source. A preview reads no records for them."""
    if (split := data.split) is None:
        return dict(named_sets)
    numbers = fractions.name_sources(split, named_sets)
    records: dict[str, fractions.Records] = {name: [] for name in numbers}
    if not data.is_preview:
        most_tokens = draft.values[TOKENS_OF_A_SET]
        records = run_once(lambda: fractions.collect_records(split, numbers, most_tokens))
    if not (records or named_sets):
        raise UserError(
            f"validation.fraction is {split.data.held_out:g}, and no held-out record was found, so there "
            "is nothing to score. Raise it, or name validation.dataset. Records that are equal, or that begin "
            "with the same long answer, are held out together or not at all."
        )
    sets = {name: fractions.as_set(split.data.sources[numbers[name]], own) for name, own in records.items()}
    return {**named_sets, **sets}


def open_sets_alone(
    draft: Derived,
    state: RunState,
    tokenizer: HuggingFaceTokenizer,
    vocab_size: int | None,
    run_once: RunOnce,
) -> dict[str, Source]:
    """The validation sets for a checkpoint's weights. Only a fraction needs the training data to be there."""
    config = draft.config
    fractions.check_not_raised(config.validation.fraction, state)
    opener = SourceOpener(run_once)
    trained = list(saved_files(sources_in(state.data)))
    sets = held_out.open_sets(config, opener, FileSet(trained) if draft.kept.is_of_earlier_release else None)
    sources = []
    if state.step and not trained:  # The checkpoint does not say what it was trained on, but the config may.
        with unless_gone():
            sources = opener.open(_sources_of_all_stages(config))
    held_out.keep_apart(sources, sets, trained, held_out.sets_key(config))
    if not config.validation.fraction:
        return sets
    data = with_held_out_sources(TrainingData({}, tokenizer, vocab_size, opener), draft, state, sets)
    return with_held_out_sets(data, draft, sets, run_once)


def _sources_of_all_stages(config: JobConfig) -> list[SourceConfig]:
    return [source for request in stage_requests(config) for source in request.mix]


def _saved_state(data: TrainingData, settings: DataSettings, start: Start) -> LoaderState:
    listed = data.listed(settings)
    stored: Mapping[str, Any] | None = start.state.data
    if stored is None:
        assert start.checkpoint
        states = torchtitan_dataset_states(start.checkpoint)
        if not (states and "fingerprint" in states[0]):
            return from_torchtitan(listed, states)
        stored = states[0]  # torchtitan ran with the plug-in, so the state is ours.
    return parse_state(listed, stored, data.opener.reopen)


def _with_saved_orders(data: TrainingData, settings: DataSettings) -> TrainingData:
    """A source that the run has begun keeps its order and its `reads_weights`, in any stage that has it."""
    if data.saved is None:
        return data
    every_source = data.listed(replace(settings, mix=tuple(data.sources)))
    _, matched = match_sources(every_source, data.saved, True, data.opener.reopen)
    sources = {}
    for (key, source), match in zip(data.sources.items(), matched):
        if not match.reads_weights:
            source = replace(source, reads_weights=False)
        sources[key] = source.with_order(match.order) if match.order else source
    return replace(data, sources=sources)
