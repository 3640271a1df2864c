"""Rows whose documents share prefixes, and those documents written out."""

import torch


def columns_of_documents(seq_lens, shared_lens):
    """For each segment of one row, the columns of its whole document."""
    documents, before, start = [], [], 0
    for length, shared in zip(seq_lens, shared_lens):
        before = [*before[:shared], *range(start, start + length)]
        start += length
        if length:
            documents.append(before)
    return documents


def logits_of_documents(model, input_ids, seq_lens, shared_lens):
    """[B * T, V]: each token's logits, from a call of a transformers model on its document alone."""
    parts = []
    for ids, lengths, shared in zip(input_ids, seq_lens.tolist(), shared_lens.tolist()):
        for columns, length in zip(columns_of_documents(lengths, shared), lengths):
            parts.append(model(input_ids=ids[columns][None], use_cache=False).logits[0, -length:])
    return torch.cat(parts)
