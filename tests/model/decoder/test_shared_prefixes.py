"""A row whose documents share prefixes trains the Decoder as the separate documents do."""

import random
from dataclasses import replace
from os.path import commonprefix

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from tests.model.reference import lively, logits_alone, logits_of, plain_config, random_batch, small_config
from torchtitan_packing import Decoder, DecoderSpec, UserError, compat
from torchtitan_packing.training.distributed.blocks import apply_activation_checkpointing


def related_documents(seed):
    """Each begins as the one before it does. Among them are twins, prefixes, continuations and strangers."""
    rng = random.Random(seed)
    documents = [rng.choices(range(97), k=12)]
    for kind in rng.sample(["twin", "prefix", "longer", "stranger", *["branch"] * 4], 8):
        before = documents[-1]
        part = rng.randint(2, len(before))
        kept = {"twin": len(before), "longer": len(before), "stranger": 0}.get(kind, part)
        added = 0 if kind in ("twin", "prefix") else rng.randint(2, 9)
        documents.append(before[:kept] + rng.choices(range(97), k=added))
    return documents


def as_one_row(documents):
    """The batch, and for each document the columns of its inputs."""
    inputs, seq_lens, shared_lens, paths = [], [], [], []
    before, path = [], []
    for ids in documents:
        shared = max(len(commonprefix([before, ids])) - 1, 0)
        if own := ids[shared:-1]:
            before = ids
            path = path[:shared] + list(range(len(inputs), len(inputs) + len(own)))
            inputs += own
            seq_lens.append(len(own))
            shared_lens.append(shared)
        paths.append(path[: len(ids) - 1])
    batch = {"input": inputs, "seq_lens": seq_lens, "shared_lens": shared_lens}
    return {key: torch.tensor([value]) for key, value in batch.items()}, paths


def errors(model, documents, batch, paths):
    """The relative errors of the logits and, if they have any, of the gradients."""
    inputs = torch.tensor([[token for ids in documents for token in ids[:-1]]])
    labels = torch.tensor([token for ids in documents for token in ids[1:]], device=model.norm.weight.device)
    apart = {"input": inputs, "seq_lens": torch.tensor([[len(path) for path in paths]])}
    columns = [column for path in paths for column in path]
    results = []
    for logits in (logits_of(model, batch)[0, columns], logits_alone(model, apart)[0]):
        results.append([logits.float()])
        if logits.requires_grad:
            results[-1] += torch.autograd.grad(F.cross_entropy(logits, labels), list(model.parameters()))
    return [((found - right).norm() / right.norm()).item() for found, right in zip(*results)]


@pytest.mark.parametrize("attn_type", ["sdpa", "varlen", "flex"])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_logits_and_gradients_are_those_of_separate_documents(attn_type):
    model, seen = lively(small_config(attn_type=attn_type)), []
    model.rope.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    with torch.set_grad_enabled(attn_type != "flex"), torch.compiler.set_stance("force_eager"):
        for seed in range(2 if attn_type == "flex" else 6):
            documents = related_documents(seed)
            batch, paths = as_one_row(documents)
            assert max(errors(model, documents, batch, paths)) < 1e-5
            assert all(seen[-1][path].tolist() == list(range(len(path))) for path in paths)
        # The control has the right positions, and masks that know nothing of sharing.
        del batch["shared_lens"]
        assert min(errors(model, documents, batch | {"positions": seen[-1][None]}, paths)) > 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("attn_type", ["sdpa", "varlen", "flex"])
def test_shared_prefixes_on_cuda(attn_type):
    model = lively(small_config(attn_type=attn_type)).to("cuda", torch.bfloat16)
    documents = related_documents(0)
    assert max(errors(model, documents, *as_one_row(documents))) < 6e-2


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_one_graph_serves_all_rows_that_share_and_one_all_others(device):
    torch.compiler.reset()
    config, counter = plain_config(attn_type="varlen", n_layers=1), CompileCounterWithBackend("aot_eager")
    model, plain = lively(config).to(device), lively(replace(config, attn_type="sdpa"))
    block = model.layers["0"]
    apply_activation_checkpointing([block], "selective", "op")
    block.forward = compat.compile_for_each_shape(block.forward, backend=counter, fullgraph=True)
    for count in (1, 2, 19, 7):
        batch, _ = random_batch([[20 - count] + [1] * count])
        for rows in (batch | {"shared_lens": torch.tensor([[0] + [20 - count] * count])}, batch):
            logits = logits_of(model, rows)
            logits.sum().backward()
            if device == "cpu":
                torch.testing.assert_close(logits, logits_of(plain, rows))
    assert counter.frame_count == 2


def test_a_model_whose_masks_know_no_sharing_is_refused_by_name():
    class Local(Decoder):
        def get_attention_masks(self, seq_lens):
            return super().get_attention_masks(seq_lens)

    class LocalSpec(DecoderSpec):
        def build(self):
            return Local(self.config)

    batch, _ = as_one_row(related_documents(0))
    with pytest.raises(UserError, match=r"Local.get_attention_masks.*shared_lens"):
        logits_of(Local(plain_config()), batch)
    assert "shared_lens" in LocalSpec(plain_config()).why_no_trees()
    assert DecoderSpec(plain_config()).why_no_trees() is None


def test_a_loop_that_ignores_loss_weights_is_told_so():
    batch, labels = random_batch([[4]])
    with pytest.raises(UserError, match=r"pop\('loss_weights'"):
        logits_of(Decoder(plain_config()), batch | {"loss_weights": torch.full(labels.shape, 2.0)})
