"""Feeds a `Trainer` from our dataset. Each process reads its own rows, and checkpoints hold the data's state."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import torch

from torchtitan_packing.data import unweighted
from torchtitan_packing.data.dataset import HuggingFaceTextDataset, merge_states
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.errors import UserError, writing
from torchtitan_packing.hf.collators import PackedCausalLMCollator, refuse_data_parallel
from torchtitan_packing.model.transformers import anatomy

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

STATE_FILE = "loader_state.json"


class StreamMixin(Trainer):
    """Lets a `Trainer` or `SFTTrainer` take a `HuggingFaceTextDataset` to train or evaluate on.

    Write `class MyTrainer(StreamMixin, SFTTrainer)`. Resuming replays no data, and works on any number of
    processes. The dataset's own `dp_rank` and `dp_world_size` are not used.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        if not isinstance(train_dataset, HuggingFaceTextDataset):
            raise UserError(
                f"train_dataset is a {type(train_dataset).__name__}; StreamMixin needs a HuggingFaceTextDataset."
            )
        # SFTTrainer takes only datasets of the datasets library, and would tokenize and cut their rows.
        stand_in = datasets.Dataset.from_dict({"input_ids": [[0, 0]]})
        if hasattr(args, "dataset_kwargs"):
            args.dataset_kwargs = {"skip_prepare_dataset": True}
        super().__init__(
            model, args, data_collator or PackedCausalLMCollator(0), stand_in, stand_in, *more, **options
        )
        refuse_data_parallel(self.args.n_gpu)
        if eval_dataset is None and self.args.eval_strategy != "no":
            raise UserError("eval_strategy is set, and there is no eval_dataset. Give one, or unset it.")
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset

    def train(self, *args: Any, **options: Any) -> Any:
        # Without ignore_data_skip, the Trainer would resume by replaying all earlier batches.
        self._restarts_data = self.args.ignore_data_skip
        self.args.ignore_data_skip = True
        try:
            return super().train(*args, **options)
        finally:
            self.args.ignore_data_skip = self._restarts_data

    def get_train_dataloader(self) -> "_Batches":
        stream = self._own_share(self.train_dataset)
        stream.load_state_dict(self.train_dataset.state_dict())
        self._loader = StepLoader(stream, self.args.train_batch_size, self.args.gradient_accumulation_steps)
        return _Batches(self._loader, self.data_collator, self.accelerator)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not isinstance(data, HuggingFaceTextDataset):
            return super().get_eval_dataloader(eval_dataset)
        if data.data.epochs is None:
            raise UserError("eval_dataset is infinite, so an evaluation would never end. Set infinite=False.")
        loader = StepLoader(self._own_share(data), self.args.eval_batch_size)
        return _Batches(loader, self.data_collator, self.accelerator)

    def _own_share(self, data: HuggingFaceTextDataset) -> HuggingFaceTextDataset:
        """Returns this process's rows. The processes of a tensor-parallel group get the same rows."""
        unweighted.check_settings(data.data)
        # A merged document would get the RoPE frequencies of the longer one.
        if data.seq_len > (anatomy.longest_with_fixed_frequencies(self.model) or data.seq_len):
            data.keep_documents_apart()
        args = self.args
        own_rows = args.train_batch_size * args.gradient_accumulation_steps
        ranks = self.get_total_train_batch_size(args) // own_rows
        return HuggingFaceTextDataset.of(data.data, args.process_index * ranks // args.world_size, ranks)

    # The Trainer calls these two on every process: the first before a checkpoint is complete, and the second
    # before it draws a batch. No public hook has that timing, or is told the folder.
    def _save_rng_state(self, output_dir: str) -> None:
        from accelerate.utils import gather_object

        super()._save_rng_state(output_dir)
        state = merge_states(gather_object([self._loader.state_dict()]))
        if self.args.should_save:
            with writing(path := Path(output_dir, STATE_FILE)):
                path.write_text(json.dumps(state))

    def _load_rng_state(self, checkpoint: str) -> None:
        super()._load_rng_state(checkpoint)
        if self._restarts_data:
            return
        file = Path(checkpoint, STATE_FILE)
        try:
            state = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot read the data's place from {file}: {error}. Resume from another checkpoint, or set "
                "ignore_data_skip=True to start the data again."
            ) from error
        self._loader.load_state_dict(state)


class _Batches:
    """Yields one process's micro-batches without reading ahead, so that the loader's state is exact."""

    def __init__(self, loader: StepLoader, collator: Any, accelerator: Any) -> None:
        self._loader = loader
        self._collator = collator
        self._accelerator = accelerator

    def __iter__(self) -> Iterator[dict[str, Any]]:
        finite = self._loader.dataset.data.epochs is not None
        device = self._accelerator.device
        try:
            for step in self._loader:
                if finite:
                    own = torch.tensor([step.has_data, step.filled_rows], device=device)
                    has_data, filled_rows = self._accelerator.reduce(own).tolist()
                    if not has_data:
                        return
                    if not filled_rows:  # The model's mean over no targets would not be finite.
                        continue
                for inputs, labels in step.batches:
                    unweighted.check_batch(inputs)
                    rows = [
                        ({key: value[b] for key, value in inputs.items()}, labels[b])
                        for b in range(len(labels))
                    ]
                    yield self._collator(rows)
        finally:
            self._loader.close()
