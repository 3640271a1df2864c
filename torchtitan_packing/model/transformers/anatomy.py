"""Where a transformers model mixes tokens, read from its modules and their code. No weight is needed.

These are rules, not a list of families. Where they miss something, the isolation check refuses the model.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from torch import nn

THRESHOLDS = (
    r".*window(_size)?|local_attention|attention_chunk_size|.*attn_chunk_length|floor_scale|.*n_floor"
    r"|index_topk|.*_budget"
)
# The package behind each fused kernel of transformers' model files. Mamba 1's scan takes no boundaries.
_KERNELS = {
    "causal_conv1d_fn": "causal_conv1d",
    "torch_chunk_gated_delta_rule": "fla",
    "chunk_kimi_delta_attention": "fla",
    "mamba2_chunk_scan": "mamba_ssm",
    "mamba_selective_scan": None,
}
_VALUE_READERS = ("nonzero", "tolist", "item", "unique", "bincount", "masked_select")


def stack_of(model: Any) -> Any:
    """The text model's embeddings and blocks, with no head."""
    decoder = model.get_decoder()
    stack = decoder if hasattr(decoder, "config") else model.base_model  # some heads are called "decoder"
    if model.get_output_embeddings() in stack.modules():  # Llama 4's decoder is the model with its head
        return next((child for child in stack.children() if hasattr(child, "config")), stack)
    return stack


def _file_of(module: nn.Module) -> ModuleType:
    return sys.modules[inspect.unwrap(type(module).forward).__module__]


def _names_in(module: nn.Module) -> tuple[str, ...]:
    """The globals and attributes that the module's forward pass names."""
    return inspect.unwrap(type(module).forward).__code__.co_names


def is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") or _uses_registry(module)


def _uses_registry(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _names_in(module)


def widest_head(stack: nn.Module) -> int | None:
    names = ("head_dim", "head_size", "attention_head_size", "qk_head_dim", "v_head_dim")
    attention = filter(is_attention, stack.modules())
    sizes = (getattr(module, name, None) for module in attention for name in names)
    return max(filter(None, sizes), default=None)


def rotary_embeddings(stack: nn.Module) -> list[nn.Module]:
    """Those that serve all blocks."""
    return [module for name, module in stack.named_modules() if re.fullmatch(r"rotary_embs?(\.\d+)?", name)]


def follows_longest_position(module: nn.Module) -> bool:
    """Whether it is a rotary embedding whose frequencies depend on the longest position in the call."""
    rope_type = str(getattr(module, "rope_type", "default"))
    if re.search("longrope|dynamic", rope_type):
        return True
    return rope_type != "default" and "max" in _names_in(module)  # PhiMoE scales every such type by it.


def longest_with_fixed_frequencies(model: nn.Module) -> int | None:
    """The length past which RoPE's frequencies follow a document's length, if they ever do."""
    lengths = []
    for module in filter(follows_longest_position, model.modules()):
        config: Any = module.config
        rope = config.rope_parameters or {}
        of_layers = [own for own in rope.values() if isinstance(own, dict)]
        lengths.append(config.max_position_embeddings)
        lengths += [own.get("original_max_position_embeddings") for own in of_layers or [rope]]
    return min(filter(None, lengths), default=None)


def _counts_columns(module: nn.Module) -> bool:
    """As Llama 4's attention does, for its temperature."""
    return is_attention(module) and "arange" in _names_in(module)


def _convolves(module: nn.Module) -> bool:
    return any(isinstance(child, nn.Conv1d) for child in module.children())


def is_sparse(module: nn.Module) -> bool:
    """Whether it chooses or compresses keys. transformers does that by `cu_seq_lens`, in a batch of one row."""
    return bool(re.search("Indexer|Compressor", type(module).__name__))


def mixers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules in which a token's result depends on its neighbours or its column, mask or not."""
    for child in module.children():
        if _is_mixer(child):
            yield child
        else:
            yield from mixers(child)


def _is_mixer(module: nn.Module) -> bool:
    if not is_attention(module):
        # Every state-space and delta-rule layer has a short convolution too.
        return _convolves(module) or follows_longest_position(module)
    computes_scores_itself = not any(map(_uses_registry, module.modules()))
    rotates = any(map(follows_longest_position, module.children()))
    return computes_scores_itself or _counts_columns(module) or rotates or _convolves(module)


def has_fused_kernels(mixer: nn.Module, device_type: str) -> bool:
    """Whether kernels that take boundaries do all of this mixer's mixing."""
    if {"causal_conv1d_forward", "causal_conv1d_fn"}.isdisjoint(_names_in(mixer)):
        return False
    if any(isinstance(child, nn.Conv1d) and child.dilation != (1,) for child in mixer.children()):
        return False
    packages = [package for kernel, package in _KERNELS.items() if hasattr(_file_of(mixer), kernel)]
    return not is_attention(mixer) and all(name and _runs_on(name, device_type) for name in packages)


def fused_scan_package(stack: nn.Module) -> str | None:
    """The installed package whose kernel runs this stack's recurrent layers on CUDA, if there is one."""
    files = set(map(_file_of, mixers(stack)))
    packages = _KERNELS | {"causal_conv1d_fn": None, "mamba_selective_scan": "mamba_ssm"}
    used = (name for kernel, name in packages.items() if any(hasattr(file, kernel) for file in files))
    return next((name for name in used if name and _runs_on(name, "cuda")), None)


def scan_chunk_size(mixer: Any) -> int | None:
    """Mamba 2's scan counts its chunks from the start of the row. The other kernels restart them."""
    return mixer.chunk_size if hasattr(_file_of(mixer), "mamba2_chunk_scan") else None


def _runs_on(package: str, device_type: str) -> bool:
    return device_type == "cuda" and find_spec(package) is not None


def counts_positions_itself(stack: nn.Module) -> bool:
    """Whether positions that count from 0 cannot be handed to it."""
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in stack.modules()):
        return True
    return "position_ids" not in inspect.signature(stack.forward).parameters


def takes_boundaries(stack: Any) -> bool:
    """Whether every place where this stack mixes tokens is a mixer, or attention that boundaries reach."""
    attention = list(filter(is_attention, stack.modules()))
    if not attention:
        return any(map(_convolves, mixers(stack)))
    if counts_positions_itself(stack) or not hasattr(stack.config, "num_hidden_layers"):
        return False  # The second is a stack of stacks, which may regroup its tokens on the way.
    if any(map(is_sparse, stack.modules())):
        source = inspect.getsource(type(stack).forward)
        return bool(re.search(r"create_compression_mask\([^)]*\*\*kwargs", source))
    names = [name for module in attention for name in _names_in(module)]
    if any(re.search("position_bias|dynamic_mask", name) for name in names):
        return False  # The attention adds values of its own to the mask.
    return any(re.fullmatch(r"create_\w*causal_mask", name) for name in vars(_file_of(stack)))


def beyond_plain_attention(stack: Any) -> str | None:
    """What mixes tokens in this stack besides causal softmax attention, in words."""
    return beyond_our_attention(stack) or changes_scores(stack)


def beyond_our_attention(stack: Any) -> str | None:
    """What mixes tokens in this stack in a way that none of our backends can, in words."""
    if not takes_boundaries(stack):
        return "layers that take no document boundaries"
    for module in (*mixers(stack), *filter(is_sparse, stack.modules())):
        return f"{type(module).__name__} layers"
    return _attention_field(stack, "drop") or _attention_dropout(stack)


def _attention_dropout(stack: nn.Module) -> str | None:
    """Finds a rate that the config has under another name, as DBRX's and Mllama's do."""
    for module in filter(_uses_registry, stack.modules()):
        for name in ("attention_dropout", "dropout"):
            rate = getattr(module, name, None)
            if isinstance(rate, float) and rate > 0:
                return f"attention dropout = {rate}"
    return None


def changes_scores(stack: Any) -> str | None:
    """The sinks or the soft cap of its attention, in words."""
    if any(getattr(module, "sinks", None) is not None for module in stack.modules()):
        return "attention sinks"
    return _attention_field(stack, "softcap")


def _attention_field(stack: Any, word: str) -> str | None:
    for name, value in stack.config.get_text_config().to_dict().items():
        if value and re.fullmatch(rf"(attn|attention)_\w*{word}\w*", name):
            return f"{name} = {value}"
    return None


def overlays_mask(model: Any) -> bool:
    """Whether it may ask for more than a causal mask on text, so that its own attention runs on each document."""
    stack = stack_of(model)
    # Under "vision", only the tokens of an image see ahead.
    if getattr(stack.config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        return True
    file = _file_of(stack)
    named = (vars(file).get(name) for name in _names_in(stack))
    helpers = [value for value in named if inspect.isfunction(value) and value.__module__ == file.__name__]
    if any("allow_is_causal_skip" in inspect.getsource(code) for code in (type(stack).forward, *helpers)):
        return True
    wrappers = (module for module in model.modules() if module is not stack and stack in module.modules())
    return any(map(_marks_images_in_every_call, wrappers))


def _marks_images_in_every_call(wrapper: nn.Module) -> bool:
    """Whether it lays blocks for images over the mask without first asking if the call has token types."""
    before, found, _ = inspect.getsource(type(wrapper).forward).partition("block_sequence_ids")
    return bool(found) and "token_type_ids is not None" not in before


def attends_in_one_call(attn_type: str, stack: nn.Module) -> bool:
    """Whether this backend takes the model's soft cap or sinks, if it has any, on every device."""
    return attn_type in ("auto", "flex") or not changes_scores(stack)


def why_no_trees(model: Any, attn_type: str) -> str | None:
    """Why a segment cannot see tokens of the segments before it, or None if it can.

    It can where all mixing of tokens is one call of our attention. Whatever runs a segment alone cannot.
    """
    stack = stack_of(model)
    name = type(model).__name__
    if more := beyond_our_attention(stack):
        return f"{name} has {more}"
    if overlays_mask(model):
        return f"{name} needs an attention mask of its own"
    if "flash" in (own := stack.config._attn_implementation):
        return f"{name} runs its own attention, {own}"
    if not attends_in_one_call(attn_type, stack):
        return (
            f"{name} has {changes_scores(stack)}, for which attn_type = {attn_type!r} runs each segment alone"
        )
    return None


def sizes_by_values(module: Any) -> bool:
    """Whether the shapes of its work depend on the values of tensors, as in a loop over experts."""
    if hasattr(module, "has_gate"):  # transformers' stacked experts, whose own code runs only as "eager"
        return module.config._experts_implementation in (None, "eager")
    # JetMoE's attention holds on to what the router inside its experts has counted.
    routers = filter(is_router, module.modules() if is_attention(module) else module.children())
    names = {name for owner in (module, *routers) for name in _names_in(owner)}
    return not names.isdisjoint(_VALUE_READERS)


def weight_clampers(module: nn.Module) -> list[str]:
    """The methods that clamp a weight in place, unseen by autograd, as Gemma 3n's do."""
    methods = [(name, value) for name, value in vars(type(module)).items() if inspect.isfunction(value)]
    return [name for name, method in methods if {"data", "clamp_"}.issubset(method.__code__.co_names)]


def is_router(module: nn.Module) -> bool:
    return bool(re.search(r"(Router|Gating)$", type(module).__name__))


def thresholds(config: Any) -> dict[str, int]:
    """The lengths past which the model treats a document otherwise, by their names in the config."""
    fields = config.get_text_config().to_dict()
    rope = fields.get("rope_parameters") or {}
    found = {name: value for name, value in fields.items() if re.fullmatch(THRESHOLDS, name)}
    if rope.get("rope_type") == "longrope":
        found["original_max_position_embeddings"] = rope.get("original_max_position_embeddings")
    return {name: value for name, value in found.items() if type(value) is int and value > 0}


def column_counter(stack: nn.Module) -> str | None:
    """The kind of module, if any, whose result follows the row's columns, whatever positions it is given."""
    for module in stack.modules():
        if _counts_columns(module) or follows_longest_position(module):
            return type(module).__name__
    return None
