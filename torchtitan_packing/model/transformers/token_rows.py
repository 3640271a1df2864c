"""Which rows of the embeddings and the LM head a LoRA has to train, because the base model never learnt them.

Tokens that were never targets all got the same gradients, which made their rows in the LM head nearly equal.
No adapter in the blocks can then make the model prefer one of them. Servers reject an adapter that has rows,
so none is trained without need.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_packing.model.spec import AddedTokens

# A row of the LM head that has a larger cosine with another row has not been learnt in pretraining.
_PARALLEL = 0.95
# Chat tuning moves rows less. SmolLM2's chat tokens lie 1.4 to 2.1% of their length from the unused rows in
# the base model, and 12 to 16% in the instruction-tuned ones.
_APART = 0.05


def unlearnt_tokens(embedding_VC: Tensor, head_VC: Tensor, added: AddedTokens) -> set[int]:
    """Returns the `added` tokens that need their rows trained, given the base model's two matrices."""
    known = {i for i in added.in_use - added.new if i < len(head_VC)}
    unlearnt = set(added.new)
    if added.turn_ends and not _coinciding(head_VC, added.turn_ends):
        # A chat model has learnt to write what it must of its own template. It needs only to read the rest.
        unlearnt |= _coinciding(embedding_VC, known & added.in_template)
        known -= added.in_template
    return unlearnt | _parallel(head_VC, known)


def _parallel(table_VC: Tensor, ids: set[int]) -> set[int]:
    """Those of `ids` whose row is zero, or points the same way as another."""
    index_N = torch.tensor(sorted(ids), dtype=torch.long)
    rows_NC = F.normalize(table_VC[index_N].float())
    counts_N = sum(
        (rows_NC @ F.normalize(part.float()).T > _PARALLEL).sum(1) for part in table_VC.split(8192)
    )
    # Each row but a zero one is parallel to itself.
    return set(index_N[counts_N != 1].tolist())


def _coinciding(table_VC: Tensor, ids: set[int] | frozenset[int]) -> set[int]:
    """Those of `ids` whose row is close to zero or to another row."""
    index_N = torch.tensor(sorted(i for i in ids if i < len(table_VC)), dtype=torch.long)
    rows_NC = table_VC[index_N].float()
    radius = _APART * table_VC[:8192].float().norm(dim=1).median()
    counts_N = sum((torch.cdist(rows_NC, part.float()) < radius).sum(1) for part in table_VC.split(8192))
    return set(index_N[(counts_N > 1) | (rows_NC.norm(dim=1) < radius)].tolist())
