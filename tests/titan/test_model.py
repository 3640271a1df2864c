"""torchtitan 0.2.2's Llama 3, built and fed as its trainer does it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from torchtitan_packing import UserError

pytest.importorskip("torchtitan")
from torchtitan.models.llama3 import Transformer
from torchtitan.models.llama3.model import model as titan_model
from torchtitan.protocols.train_spec import get_train_spec
from torchtitan.train import Trainer

from tests.titan.jobs import build_loader, job
from torchtitan_packing.titan import model as packed_model

FLAVORS = {"sdpa": "debugmodel", "flex": "debugmodel_flex_attn", "varlen": "debugmodel_varlen_attn"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def eager_flex_on_cpu():
    with torch.compiler.set_stance("default" if torch.cuda.is_available() else "force_eager"):
        yield


def models(config):
    """The plug-in's model, and torchtitan's unchanged one with the same weights."""
    spec = get_train_spec("llama3")
    args = replace(spec.model_args[config.model.flavor], dim=64, n_layers=2, n_heads=4, n_kv_heads=2)
    args.update_from_config(config)
    torch.manual_seed(0)
    packed, stock = spec.model_cls(args), Transformer(replace(args, attn_type="sdpa"))
    for block in packed.layers.values():  # so that a leak stands out from bfloat16's rounding
        block.attention.wo.weight.data *= 4
    stock.load_state_dict(packed.state_dict())
    return packed, stock


def forward(model, batch):
    trainer = SimpleNamespace(
        model_args=model.model_args,
        model_parts=[model],
        tokenizer=object(),
        parallel_dims=SimpleNamespace(cp_enabled=False),
    )
    inputs, _, extra_inputs, extra_kwargs = Trainer.post_dataloading_process(trainer, batch, None)
    return model(inputs, **extra_inputs, **extra_kwargs)


def per_document(function, batch):
    rows = zip(batch["input"], batch["seq_lens"].tolist())
    return torch.stack([torch.cat([function(ids) for ids in row.split(n) if len(ids)]) for row, n in rows])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("attn_type", FLAVORS)
@torch.no_grad()
def test_packed_documents_give_their_own_logits(tmp_path, attn_type, device):
    def error(**packing):
        config = job(tmp_path, model={"flavor": FLAVORS[attn_type]}, packing=packing)
        packed, stock = (model.to(device) for model in models(config))
        batch = {key: value.to(device) for key, value in next(iter(build_loader(config)))[0].items()}
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            alone = per_document(lambda ids: stock(ids[None])[0], batch | {"seq_lens": seq_lens})
            return (forward(packed, batch) - alone).abs().max()

    seq_lens = next(iter(build_loader(job(tmp_path))))[0]["seq_lens"]
    assert seq_lens.count_nonzero() > 4 and not torch.equal(*seq_lens)
    tolerance = 1e-4 if device == "cpu" else 0.1
    assert error() < tolerance and error(mask_documents=False) > 0.2


@pytest.mark.parametrize("attn_type", FLAVORS)
@pytest.mark.parametrize("reset", [True, False])
@torch.no_grad()
def test_the_positions_that_reach_rope(tmp_path, monkeypatch, attn_type, reset):
    seen = []

    def spy(q, k, freqs_cis, positions):
        seen.append(positions)
        return q, k

    for module in (titan_model, packed_model):
        monkeypatch.setattr(module, "apply_rotary_emb", spy)
    config = job(tmp_path, model={"attn_type": attn_type}, packing={"reset_positions": reset})
    (model, _), (batch, _) = models(config), next(iter(build_loader(config)))
    assert model.model_args.attn_type == attn_type
    with torch.compiler.set_stance("force_eager"):
        forward(model, batch)
    expected = (
        per_document(lambda ids: torch.arange(len(ids)), batch) if reset else torch.arange(32).repeat(2, 1)
    )
    assert [positions.tolist() for positions in seen] == [expected.tolist()] * 2


def test_a_batch_without_seq_lens_is_not_scanned_for_eos(tmp_path):
    model, _ = models(job(tmp_path, model={"flavor": FLAVORS["varlen"]}))
    with pytest.raises(UserError, match="no seq_lens"):
        forward(model, {"input": torch.ones(1, 8, dtype=torch.int64)})


@torch.no_grad()
def test_bare_tokens_are_one_document(tmp_path):
    (packed, stock), tokens = models(job(tmp_path)), torch.arange(16).view(2, 8)
    torch.testing.assert_close(packed(tokens), stock(tokens))
