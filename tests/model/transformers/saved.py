"""Tiny models saved as transformers stores them, and their loss on each document alone."""

import torch
import torch.nn.functional as F
import transformers

from tests.support.tiny_models import tiny_config, tiny_model

transformers.logging.disable_progress_bar()


def save(model_type, folder, **overrides):
    model = tiny_model(model_type, **overrides)
    model.save_pretrained(folder)
    return load(folder)


def save_multimodal(model_type, folder):
    vision = tiny_config(model_type).vision_config.to_dict() | {"image_size": 32, "patch_size": 2}
    config = tiny_config(model_type, vision_config=vision)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    return load(folder)


def load(folder):
    """Every weight must come from the folder. Only eager attention has Gemma 2's cap."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return model


def documents_of(batch, labels):
    """The (tokens, labels) of each segment that is not padding."""
    lengths = [length for length in batch["seq_lens"].flatten().tolist() if length]
    segments = zip(batch["input"].flatten().split(lengths), labels.flatten().split(lengths))
    return [(tokens, targets) for tokens, targets in segments if (targets != -100).any()]


def loss_alone(model, batch, labels):
    """The summed cross-entropy."""
    return sum(
        F.cross_entropy(model(input_ids=tokens[None], use_cache=False).logits[0], targets, reduction="sum")
        for tokens, targets in documents_of(batch, labels)
    )


def assert_same_gradients(found, model, tolerance=2e-4):
    """`found` has the trainer's names."""
    right = {
        f"lm.{name}": weight.grad for name, weight in model.named_parameters() if weight.grad is not None
    }
    floor = 1e-3 * torch.nn.utils.get_total_norm(right.values())
    for name, gradient in right.items():
        assert (found[name] - gradient).norm() <= tolerance * max(gradient.norm(), floor), name
