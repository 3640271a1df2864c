"""One step of a transformers model as our trainer takes it, from stored weights to an export, on one rank."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.utils import counters
from torch.nn.utils import get_total_norm

from torchtitan_packing.model.settings import LoRASettings
from torchtitan_packing.model.spec import ModelSettings, saved_tensors
from torchtitan_packing.model.transformers.attention import own_attention
from torchtitan_packing.model.transformers.spec import TransformersSpec
from torchtitan_packing.training.distributed.mesh import build_mesh
from torchtitan_packing.training.distributed.parallelize import build_model
from torchtitan_packing.training.forward import make_loss
from torchtitan_packing.training.probe import probe_isolation

# Rows of one length. The compiler treats a size of 1 apart, so one document and one token are among them.
COMPILED_LAYOUTS = [[9, 20, 3, 16], [48], [1, 47], [5, 2, 7, 17, 4, 4, 9]]


def summed_loss(model: Any, documents: list[Tensor]) -> Tensor:
    logits = [model(input_ids=ids[None, :-1], use_cache=False).logits[0] for ids in documents]
    return F.cross_entropy(torch.cat(logits), torch.cat([ids[1:] for ids in documents]), reduction="sum")


def as_trained(original: Any, documents: list[Tensor], dtype: torch.dtype) -> bool:
    """Whether the loss and the gradient's norm are those of the exported model on each document alone.

    The export must also give the original's loss. In bfloat16 the step need only come near.
    """
    documents = sorted(documents, key=len)[:3]
    batch = {
        "input": torch.cat([ids[:-1] for ids in documents])[None],
        "seq_lens": torch.tensor([[len(ids) - 1 for ids in documents]]),
    }
    with tempfile.TemporaryDirectory() as folder:
        original.save_pretrained(folder)
        spec = TransformersSpec.from_settings(ModelSettings(flavor="", vocab_size=0, pretrained=folder))
        mesh = build_mesh("cpu")
        model = build_model(spec, mesh, mesh.device, seed=0, param_dtype=dtype, ac_mode="full").eval()
        spec.load_pretrained(model, folder)
        probe_isolation(spec, model, mesh, 32, trees=spec.why_no_trees() is None)
        step = partial(make_loss(model, mesh), batch, torch.cat([ids[1:] for ids in documents])[None])
        model.train()
        step().total.backward()  # with dropout, so it only has to run
        model.eval().zero_grad()
        loss = step().total
        loss.backward()
        norm = get_total_norm([w.grad.full_tensor() for w in model.parameters() if w.grad is not None])
        weights = {name: getattr(w, "full_tensor", w.clone)() for name, w in saved_tensors(model)[0].items()}
        Path(folder, "export").mkdir()
        spec.export(weights, Path(folder, "export"), 32, torch.float32)
        attention = own_attention(model.lm.config)
        stored, exported = (
            type(model.lm).from_pretrained(path, attn_implementation=attention)
            for path in (folder, Path(folder, "export"))
        )
        # Loading thaws what a model's own code freezes, such as a table of sines.
        for weight, built in zip(exported.parameters(), original.parameters()):
            weight.requires_grad_(built.requires_grad)
        right = summed_loss(exported, documents)
        right.backward()
        right_norm = get_total_norm([w.grad for w in exported.parameters() if w.grad is not None])
        pairs = [(loss, right), (summed_loss(stored, documents), right)]
    if dtype == torch.float32:
        return all(torch.allclose(a, b, rtol=1e-4) for a, b in [*pairs, (norm, right_norm)])
    return bool(norm.isfinite()) and all(torch.allclose(a, b, rtol=0.05) for a, b in pairs)


def compilations() -> int:
    """The count rises with each graph, and with each function that is traced but gives none."""
    return counters["stats"]["unique_graphs"] + counters["frames"]["total"]


def as_compiled(original: Any, lora: LoRASettings | None = None, **checkpointing: Any) -> bool:
    """Whether compiled steps give the loss and the gradients of eager ones. A later step must compile nothing."""
    length = sum(COMPILED_LAYOUTS[0])
    tokens, labels = torch.randint(5, 200, (2, len(COMPILED_LAYOUTS), 1, length))
    mesh = build_mesh("cpu")

    def results(folder: str, backend: str | None) -> Iterator[Tensor]:
        settings = ModelSettings(flavor="", vocab_size=0, pretrained=folder, lora=lora)
        spec = TransformersSpec.from_settings(settings)
        model = build_model(spec, mesh, mesh.device, seed=0, compile_backend=backend, **checkpointing)
        spec.load_pretrained(model, folder)
        if backend:
            probe_isolation(spec, model, mesh, length)
        for step, layout in enumerate(COMPILED_LAYOUTS):
            before = compilations()
            torch.manual_seed(step)
            model.zero_grad()
            batch = {"input": tokens[step], "seq_lens": torch.tensor([layout])}
            loss = make_loss(model, mesh)(batch, labels[step]).total
            loss.backward()
            if step and compilations() > before:
                raise AssertionError(f"The documents {layout} compiled again.")
            yield loss.detach()
            yield torch.cat(
                [w.grad.full_tensor().flatten() for w in model.parameters() if w.grad is not None]
            )

    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        original.save_pretrained(folder)
        eager = list(results(folder, None))
        compiled = list(results(folder, "aot_eager"))
    return all((found - right).norm() <= 1e-4 * right.norm() for found, right in zip(compiled, eager))
