import datasets
import pytest
import torch

from tests.hf.models import (
    CLS,
    MASK,
    PAD,
    POSITIONS,
    SEP,
    document,
    row,
    tiny_config,
    tiny_model,
    tiny_tokenizer,
)
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf import (
    PackedCausalLMCollator,
    PackedMLMCollator,
    check_isolation,
    collators,
    pack_dataset,
)

# Longer than every local window of the tiny models. The rows differ in layout, and one is padded.
LAYOUT = [[document(5, 1), document(17, 2), document(9, 3)], [document(14, 4), document(3, 5)]]
ROWS = [row(*documents) for documents in LAYOUT]
DECODERS = ["llama", "qwen2", "qwen3", "mistral", "gpt2"]


@torch.no_grad()
def worst_error(model, batch):
    """The largest distance of a packed document's logits from those that it gives alone."""
    logits, errors = model(**batch).logits, []
    for number, documents in enumerate(LAYOUT):
        start = 0
        for ids in documents:
            alone = model(torch.tensor([ids], device=model.device)).logits[0]
            errors.append((logits[number, start : start + len(ids)] - alone).abs().max())
            start += len(ids)
    return max(errors)


def without(batch, *names):
    return {name: value for name, value in batch.items() if name not in names}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", DECODERS)
def test_a_decoder_gives_each_document_its_own_logits(model_type, attention):
    model = tiny_model(model_type, attention, use_cache=True)
    batch = PackedCausalLMCollator(PAD)(ROWS)
    assert worst_error(model, batch) < 1e-4
    assert worst_error(model, without(batch, "use_cache")) > 0.01
    check_isolation(model, PackedCausalLMCollator(PAD))


def test_batches_that_accelerate_would_slice_are_refused(monkeypatch):
    from accelerate import Accelerator, PartialState
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

    def first_batch(loader, **options):
        return list(loader(ROWS, batch_size=2, collate_fn=PackedCausalLMCollator(PAD, **options)))[0]

    Accelerator(cpu=True)
    with pytest.raises(UserError, match="StreamMixin.*dispatch_batches"):
        first_batch(DataLoaderDispatcher)
    assert worst_error(tiny_model("llama"), first_batch(DataLoaderShard)) < 1e-4
    monkeypatch.setattr(PartialState(), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="nn.DataParallel.*torchrun --nproc_per_node=2"):
        first_batch(DataLoaderShard)
    assert "cu_seq_lens_q" in first_batch(DataLoaderShard, model_spans_gpus=True)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", collators._PACKED_ENCODERS)
def test_an_encoder_gives_each_document_its_own_logits(model_type, attention):
    model = tiny_model(model_type, attention, causal=False)
    collator = PackedMLMCollator(tiny_tokenizer(), model.config, mlm_probability=0)
    batch = collator(ROWS)
    assert worst_error(model, batch) < 1e-4
    assert worst_error(model, without(batch, "attention_mask", "position_ids")) > 0.01
    check_isolation(model, collator)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_modernbert_needs_its_local_mask(attention):
    model = tiny_model("modernbert", attention, causal=False)
    batch = PackedMLMCollator(tiny_tokenizer(), model.config, "mask", 0)(ROWS)
    assert worst_error(model, batch | {"attention_mask": batch["attention_mask"]["full_attention"]}) > 1e-3
    assert batch["position_ids"][1, :17].tolist() == [*range(14), 0, 1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", [*DECODERS, "bert", "roberta", "modernbert"])
def test_flash_attention_keeps_documents_apart(model_type):
    pytest.importorskip("flash_attn")
    causal = model_type in DECODERS
    model = tiny_model(model_type, causal=causal).to("cuda", torch.bfloat16)
    model.set_attn_implementation("flash_attention_2")
    collator = PackedCausalLMCollator(PAD) if causal else PackedMLMCollator(tiny_tokenizer(), model.config)
    check_isolation(model, collator)
    with pytest.raises(UserError, match="depend on another"):
        check_isolation(model, lambda rows: {"input_ids": PackedCausalLMCollator(PAD)(rows)["input_ids"]})


def test_the_causal_batch_when_padding_is_eos():
    batch = PackedCausalLMCollator(2)([row([5, 6, 2], [7, 2]), row([8, 2, 2])])
    assert {name: torch.as_tensor(value).tolist() for name, value in batch.items()} == {
        "input_ids": [[5, 6, 2, 7, 2], [8, 2, 2, 2, 2]],
        "labels": [[-100, 6, 2, -100, 2], [-100, 2, 2, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1], [0, 1, 2, 0, 1]],
        "cu_seq_lens_q": [0, 3, 5, 8, 10],
        "cu_seq_lens_k": [0, 3, 5, 8, 10],
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    assert batch["cu_seq_lens_q"].dtype == torch.int32


def test_own_labels_document_starts_and_a_fixed_width():
    rows = [row([5, 6], [7, 8]) | {"labels": torch.tensor([5, -100, 7, 8])}]
    batch = PackedCausalLMCollator(0, mask_document_starts=False, pad_to_multiple_of=3)(rows)
    assert batch["labels"].tolist() == [[5, -100, 7, 8, -100, -100]]
    PackedCausalLMCollator(0)(rows)
    assert rows[0]["labels"].tolist() == [5, -100, 7, 8]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"input_ids": [5, 6]}, "remove_unused_columns=False"),
        ({"input_ids": [5, 6], "seq_lengths": [3]}, "2 input_ids"),
        ({"input_ids": [5, 6], "seq_lengths": [2], "labels": [5]}, "1 labels"),
    ],
)
def test_a_row_without_true_boundaries_is_refused(bad, message):
    with pytest.raises(UserError, match=message):
        PackedCausalLMCollator(PAD)([bad])


def test_unpad_gives_each_document_a_row():
    batch = PackedMLMCollator(tiny_tokenizer(), tiny_config("modernbert"), "unpad", 0)(ROWS)
    found = [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
    assert found == sum(LAYOUT, [])


def test_auto_follows_the_model_and_the_library(monkeypatch):
    def auto(model_type):
        return PackedMLMCollator(tiny_tokenizer(), tiny_config(model_type)).mode

    assert [auto(name) for name in ("bert", "modernbert", "deberta-v2")] == ["mask", "mask", "unpad"]
    monkeypatch.setattr(collators, "import_module", lambda name: object())
    assert auto("modernbert") == "unpad"


def test_flash_attention_gets_boundaries_in_place_of_a_mask():
    config = tiny_config("modernbert", attn_implementation="flash_attention_2")
    batch = PackedMLMCollator(tiny_tokenizer(), config)(ROWS)
    assert "attention_mask" not in batch and batch["cu_seq_lens_q"].tolist() == [0, 5, 22, 31, 45, 48, 62]


@pytest.mark.parametrize("mode", ["mask", "unpad"])
def test_only_ordinary_tokens_are_masked_or_predicted(mode):
    torch.manual_seed(0)
    plain, some, every = (
        PackedMLMCollator(tiny_tokenizer(), tiny_config("bert"), mode, share)(ROWS * 100)
        for share in (0, 0.15, 1)
    )
    ids = plain["input_ids"]
    ordinary = ids > 4
    assert torch.equal(every["labels"], torch.where(ordinary, ids, -100))
    assert torch.equal(every["input_ids"][~ordinary], ids[~ordinary])
    hidden = every["input_ids"][ordinary]
    assert ((hidden == MASK) | (hidden > 4)).all()
    assert (hidden == MASK).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (hidden == ids[ordinary]).float().mean() == pytest.approx(0.1, abs=0.03)
    assert (some["labels"][ordinary] != -100).float().mean() == pytest.approx(0.15, abs=0.03)
    assert torch.equal(some["input_ids"][some["labels"] == -100], ids[some["labels"] == -100])


@pytest.mark.parametrize("repeat_ends", [False, True])
@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_each_piece_of_a_split_document_gets_cls_and_sep(model_type, strategy, repeat_ends):
    model, long = tiny_model(model_type, causal=False), document(130)
    source = datasets.Dataset.from_dict({"input_ids": [long]})
    rows = list(pack_dataset(source, POSITIONS, strategy, repeat_ends=repeat_ends, overlap=False))
    batch = PackedMLMCollator(tiny_tokenizer(), model.config, "unpad", 0)(rows)
    found = [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
    assert {(piece[0], piece[-1]) for piece in found} == {(CLS, SEP)}
    assert sum((piece[1:-1] for piece in found), []) == long[1:-1]
    # No piece outruns the table of positions.
    assert model(**PackedMLMCollator(tiny_tokenizer(), model.config, "mask", 0.5)(rows)).loss.isfinite()


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("deberta-v2", {"mode": "mask"}, "deberta-v2 model cannot honour"),
        ("bert", {"mode": "flat"}, "mode is 'flat'"),
        ("bert", {"mlm_probability": 15}, "mlm_probability is 15"),
    ],
)
def test_encoder_refusals(model_type, options, message):
    with pytest.raises(UserError, match=message):
        PackedMLMCollator(tiny_tokenizer(), tiny_config(model_type), **options)


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
def test_a_rows_mask_says_which_tokens_are_targets(name):
    masked = row([CLS, 10, 11, SEP], [20, 21, 22]) | {name: [0, 0, 1, 1, 0, 0, 1]}
    wanted = [[-100, -100, 11, SEP, -100, -100, 22]]
    assert PackedCausalLMCollator(PAD)([masked])["labels"].tolist() == wanted
    assert collators.padded_causal_batch([masked], PAD)["labels"].tolist() == wanted
    for mode in ("mask", "unpad"):
        labels = PackedMLMCollator(tiny_tokenizer(), tiny_config("bert"), mode, 1)([masked])["labels"]
        assert labels[labels != -100].tolist() == [11, 22]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"completion_mask": [1]}, "1 completion_mask"),
        ({"assistant_masks": [0.5, 1]}, "a 0 or a 1"),
        ({"attention_mask": [1, 0]}, "without padding"),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused(columns, message):
    with pytest.raises(UserError, match=message):
        PackedCausalLMCollator(PAD)([row([5, 6]) | columns])


def test_a_column_of_weights_is_a_mask_or_is_refused():
    collator = PackedCausalLMCollator(PAD)
    given = {"input_ids": [5, 6, 7], "seq_lengths": [3]}
    assert collator([given | {"loss_weights": [1.0, 0.0, 1.0]}])["labels"].tolist() == [[-100, -100, 7]]
    refused = {"loss_weights": [1, 0.5, 1], "weights": [1, 2, 1], "weight": 2, "shared_lens": [1]}
    for name, value in refused.items():
        with pytest.raises(UserError, match=name):
            collator([given | {name: value}])
    assert collator([given | {"weight": 1, "shared_lens": [0]}])["labels"].tolist() == [[-100, 6, 7]]
