import pytest
import torch

from tests.model.reference import lively, logits_of, small_config
from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.model import Decoder

TOKENS = torch.arange(10).view(2, 5)


class Echo:
    def get_attention_masks(self, seq_lens):
        return seq_lens.tolist()


@pytest.mark.parametrize(
    ("given", "positions", "seq_lens"),
    [
        ({}, [[0, 1, 2, 3, 4]] * 2, [[5], [5]]),
        ({"seq_lens": [[2, 3], [5, 0]]}, [[0, 1, 0, 1, 2], [0, 1, 2, 3, 4]], [[2, 3], [5, 0]]),
        ({"seq_lens": [[2, 3]] * 2, "positions": [[7] * 5] * 2}, [[7] * 5] * 2, [[2, 3]] * 2),
        ({"seq_lens": [[2, 3]] * 2, "attention_mask": [[1] * 5] * 2}, [[0, 1, 0, 1, 2]] * 2, [[2, 3]] * 2),
        (
            {"attention_mask": [[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]]},
            [[0, 0, 0, 1, 2], [0, 1, 2, 0, 0]],
            [[2, 3, 0], [3, 2, 0]],
        ),
    ],
)
def test_what_the_model_gets(given, positions, seq_lens):
    input_dict = {"input": TOKENS, "other": "kept", **{k: torch.tensor(v) for k, v in given.items()}}
    keys = list(input_dict)
    inputs, labels, extra_inputs, extra_kwargs = post_dataloading_process(input_dict, TOKENS + 1, Echo())
    assert torch.equal(inputs, TOKENS) and torch.equal(labels, TOKENS + 1)
    assert extra_inputs.pop("positions").tolist() == positions
    assert extra_inputs == {"other": "kept"}
    assert extra_kwargs == {"attention_masks": seq_lens}
    assert list(input_dict) == keys


@pytest.mark.parametrize(
    ("input_dict", "message"),
    [
        ({"input_ids": TOKENS}, "'input'"),
        ({"input": TOKENS[0]}, "rows, tokens"),
        ({"input": TOKENS, "seq_lens": torch.tensor([[2, 2], [4, 0]])}, r"seq_lens describes \[2, 4\]"),
        ({"input": TOKENS, "seq_lens": torch.tensor([[2, 3]])}, r"seq_lens describes \[1, 5\]"),
        ({"input": TOKENS, "attention_mask": torch.ones(2, 4)}, "attention_mask describes"),
    ],
)
def test_a_batch_that_does_not_add_up_is_refused(input_dict, message):
    with pytest.raises(UserError, match=message):
        post_dataloading_process(input_dict, TOKENS, Echo())


@pytest.mark.parametrize("attn_type", ["sdpa", "varlen"])
def test_padding_leaves_the_real_tokens_their_logits(attn_type):
    model = lively(small_config(attn_type=attn_type))
    tokens = torch.arange(36).view(3, 12)
    mask = torch.tensor([[0] * 3 + [1] * 9, [1] * 8 + [0] * 4, [0] + [1] * 10 + [0]]).bool()
    seen = []
    model.rope.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    logits = logits_of(model, {"input": tokens, "attention_mask": mask})
    assert seen[0][0].tolist() == [0, 0, 0, *range(9)]
    for row in range(3):
        torch.testing.assert_close(logits[row, mask[row]], model(tokens[row, mask[row]][None])[0])
    assert not torch.allclose(logits[0, 3:], model(tokens)[0, 3:], atol=1e-2)


def test_a_host_batch_goes_to_the_models_device_and_nothing_comes_back():
    with torch.device("meta"):
        model = Decoder(small_config(attn_type="flex"))
    input_dict = {"input": TOKENS, "seq_lens": torch.tensor([[2, 3], [5, 0]]), "other": TOKENS}
    inputs, labels, extra_inputs, extra_kwargs = post_dataloading_process(input_dict, TOKENS, model)
    lists = [mask.kv_indices for mask in extra_kwargs["attention_masks"].values()]
    assert [t.is_meta for t in (inputs, labels, *extra_inputs.values(), *lists)] == [True] * 7
