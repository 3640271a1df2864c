import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers

from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.packing.rows import Piece
from torchtitan_packing.data.sources.records import Tokens

TEXT = "Élan vital, 中文 and 🙂🙂 over the river."


def document(ids, labels=None):
    return Tokens(np.array(ids), np.array(labels or ids))


def piece_of(document, start, length):
    return Piece(document, start, length, 0, 0, "", 0, 0)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
def test_pieces_add_up_to_the_text_even_when_cut_inside_a_character(size):
    tokenizer = HuggingFaceTokenizer("builtin")
    ids = tokenizer.encode(TEXT, add_bos=True, add_eos=True)
    pieces = [
        piece_of(document(ids), at, min(size, len(ids) - 1 - at)) for at in range(0, len(ids) - 1, size)
    ]
    assert sum(piece.target_bytes(tokenizer) for piece in pieces) == len(TEXT.encode())


@pytest.mark.parametrize("seq_len", [4, 100])
def test_a_tokenizer_that_loses_text_is_still_measured_by_the_text(tmp_path, seq_len):
    lossy = Tokenizer.from_file(str(HuggingFaceTokenizer("builtin").file))
    lossy.normalizer = normalizers.Replace(" ", "")
    lossy.save(str(tmp_path / "tokenizer.json"))
    builtin = HuggingFaceTokenizer("builtin")
    tokenizer = HuggingFaceTokenizer(tmp_path, bos_token=builtin.bos_token, eos_token=builtin.eos_token)
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    data = HuggingFaceTextDataset(tmp_path / "a.txt", None, tokenizer, seq_len)
    pieces = [piece for row in next(StepLoader(data, 32)).rows for piece in row]
    assert sum(piece.target_bytes(tokenizer) for piece in pieces) == len(TEXT.encode())


@pytest.mark.parametrize("seq_len", [4, 100])
def test_without_a_bos_the_first_token_is_not_counted(tmp_path, seq_len):
    tokenizer = HuggingFaceTokenizer("builtin", bos_token="none")
    text = f"The {TEXT}"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    data = HuggingFaceTextDataset(tmp_path / "a.txt", None, tokenizer, seq_len)
    pieces = [piece for row in next(StepLoader(data, 32)).rows for piece in row]
    scored = tokenizer.decode(tokenizer.encode(text)[1:])
    assert sum(piece.target_bytes(tokenizer) for piece in pieces) == len(scored.encode()) < len(text.encode())


def test_only_targets_count():
    tokenizer = HuggingFaceTokenizer("builtin")
    question, answer = tokenizer.encode("Why so?"), tokenizer.encode(" Très bien.")
    turns = document((question + answer) * 2, ([-100] * len(question) + answer) * 2)
    assert piece_of(turns, 0, len(turns.ids) - 1).target_bytes(tokenizer) == 2 * len(" Très bien.".encode())
