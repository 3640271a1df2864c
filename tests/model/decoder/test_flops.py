import torch
from torch import nn

from tests.model.reference import looped_mask, plain_config, small_config
from torchtitan_packing.model.decoder.flops import training_flops
from torchtitan_packing.model.decoder.model import Decoder


def test_flops_count_the_weights_and_the_pairs_that_the_masks_allow():
    rows = [[9, 1, 17, 5], [2, 30, 0, 0]]
    config = small_config(n_layers=4, head_dim=10, enable_weight_tying=True)
    weights = sum(m.weight.numel() for m in Decoder(config).modules() if isinstance(m, nn.Linear))
    pairs = sum(looped_mask(rows, **o).sum() for o in ({}, {"window": 5}, {"chunk": 7}, {}))
    assert training_flops(config, torch.tensor(rows)) == 6 * 64 * weights + 12 * 4 * 10 * int(pairs)


def test_short_documents_cost_less_than_the_row_squared():
    whole, cut = (training_flops(plain_config(), torch.full((1, n), 131072 // n)) for n in (1, 1024))
    assert whole > 100 * cut
