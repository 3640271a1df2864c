import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from tests.support.memory import peak_megabytes
from torchtitan_packing.model.loss import chunk_loss, chunked_cross_entropy, compiled_chunk_loss


def plain_loss(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1).float(), labels.flatten(), reduction="sum")


def inputs(dtype=torch.float32, tokens=25, vocab_size=50):
    torch.manual_seed(0)
    labels = torch.randint(vocab_size, (2, tokens))
    labels[0, 5:20] = -100
    hidden, weight = torch.randn(2, tokens, 8), torch.randn(vocab_size, 8) / 3
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), labels


def with_gradients(loss, hidden, weight, labels, **options):
    total = loss(hidden, weight, labels, **options)
    return total, *torch.autograd.grad(total / 35, (hidden, weight))


@pytest.mark.parametrize(("chunk_tokens", "compiled"), [(1, False), (7, False), (1024, False), (25, True)])
def test_it_equals_the_plain_loss(chunk_tokens, compiled):
    loss_of_chunk = compiled_chunk_loss("aot_eager") if compiled else chunk_loss
    options = {"chunk_tokens": chunk_tokens, "loss_of_chunk": loss_of_chunk}
    expected = with_gradients(plain_loss, *inputs())
    torch.testing.assert_close(with_gradients(chunked_cross_entropy, *inputs(), **options), expected)
    with torch.no_grad():
        torch.testing.assert_close(chunked_cross_entropy(*inputs(), **options), expected[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bias_and_a_cap(compiled):
    hidden, weight, labels = inputs()
    bias = torch.randn(len(weight), requires_grad=True)
    logits = 1.5 * torch.tanh(F.linear(hidden, weight, bias) / 1.5)
    right = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    loss_of_chunk = compiled_chunk_loss("aot_eager") if compiled else chunk_loss
    ours = chunked_cross_entropy(
        hidden, weight, labels, bias=bias, cap=1.5, chunk_tokens=25, loss_of_chunk=loss_of_chunk
    )
    torch.testing.assert_close(
        *([x, *torch.autograd.grad(x / 3, (hidden, weight, bias))] for x in (ours, right))
    )


def test_many_chunks_in_bfloat16_lose_no_more_than_the_plain_loss():
    hidden, weight, labels = inputs(torch.bfloat16, tokens=500)
    exact = with_gradients(plain_loss, hidden.float(), weight.float(), labels)
    ours = with_gradients(chunked_cross_entropy, hidden, weight, labels, chunk_tokens=4)
    assert ours[0].dtype == torch.float32
    for found, right in zip(ours, exact):
        assert (found - right).norm() < 0.005 * right.norm()


def test_no_target_gives_zeros():
    hidden, weight, labels = inputs()
    results = with_gradients(chunked_cross_entropy, hidden, weight, torch.full_like(labels, -100))
    assert [result.abs().sum().item() for result in results] == [0, 0, 0]


def test_it_takes_under_half_the_memory():
    arguments = inputs(tokens=4096, vocab_size=512)
    chunked = peak_megabytes(lambda: with_gradients(chunked_cross_entropy, *arguments))
    assert 0 < chunked < peak_megabytes(lambda: with_gradients(plain_loss, *arguments)) / 2


def test_only_targets_reach_the_lm_head():
    hidden, weight, labels = inputs()
    by_token = torch.zeros(labels.shape)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        chunked_cross_entropy(hidden, weight, labels, chunk_tokens=8, token_losses=by_token)
    assert counter.get_total_flops() == 2 * weight.numel() * (labels != -100).sum()
    torch.testing.assert_close(by_token, F.cross_entropy((hidden @ weight.T).mT, labels, reduction="none"))


@pytest.mark.parametrize("compiled", [False, True])
def test_z_loss_is_in_the_gradient_and_not_in_the_value(compiled):
    hidden, weight, labels = inputs()
    logits = 1.5 * torch.tanh(F.linear(hidden, weight) / 1.5)
    right = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    right_z, z = logits.logsumexp(-1)[labels != -100].square().sum(), torch.zeros(())
    options = {"loss_of_chunk": compiled_chunk_loss("aot_eager")} if compiled else {"chunk_tokens": 7}
    ours = chunked_cross_entropy(hidden, weight, labels, cap=1.5, z_weight=0.1, z_total=z, **options)
    torch.testing.assert_close([ours, z], [right, right_z])
    torch.testing.assert_close(
        *(torch.autograd.grad(x, (hidden, weight)) for x in (ours, right + 0.1 * right_z))
    )


def test_no_number_of_targets_compiles_again():
    graphs = []
    loss_of_chunk = compiled_chunk_loss(lambda graph, _: graphs.append(graph) or graph)
    hidden, weight, labels = inputs(tokens=1100)
    for targets in (1, 2, 77, 1024, 2050, 2100):
        chosen = labels.where(torch.arange(2200).view(2, -1) >= 2200 - targets, -100)
        found = with_gradients(chunked_cross_entropy, hidden, weight, chosen, loss_of_chunk=loss_of_chunk)
        torch.testing.assert_close(found, with_gradients(plain_loss, hidden, weight, chosen))
    assert len(graphs) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_weights_reach_the_loss_the_z_loss_and_every_gradient(compiled):
    hidden, weight, labels = inputs()
    bias = torch.randn(len(weight), requires_grad=True)
    weights = 3 * torch.rand(labels.shape) * (labels != -100)
    logits = 1.5 * torch.tanh(F.linear(hidden, weight, bias) / 1.5)
    each = F.cross_entropy(logits.mT, labels, reduction="none")
    right = (weights * each).sum()
    right_z = (weights * logits.logsumexp(-1).square()).sum()
    z = torch.zeros(())
    by_token = torch.zeros(labels.shape)
    options = {"loss_of_chunk": compiled_chunk_loss("aot_eager")} if compiled else {"chunk_tokens": 7}
    options |= {"bias": bias, "cap": 1.5, "z_weight": 0.1, "z_total": z, "token_losses": by_token}
    ours = chunked_cross_entropy(hidden, weight, labels, loss_weights=weights, **options)
    torch.testing.assert_close([ours, z, by_token], [right, right_z, each])
    torch.testing.assert_close(
        *(torch.autograd.grad(x, (hidden, weight, bias)) for x in (ours, right + 0.1 * right_z))
    )


def test_bfloat16_does_not_round_the_weights():
    factor = 1 + 2**-9 - 2**-13  # No bfloat16 number changes by so little.
    hidden, weight, labels = inputs(torch.bfloat16, tokens=500, vocab_size=500)
    # The products' own rounding must average out, so another weight has already spread their low bits.
    spread = 1 + torch.rand(labels.shape)
    bias = torch.zeros(len(weight), dtype=torch.bfloat16, requires_grad=True)
    results = []
    for weights in (spread.bfloat16().float(), spread.bfloat16().float() * factor):
        total = chunked_cross_entropy(hidden, weight, labels, bias=bias, loss_weights=weights)
        results.append([total, *torch.autograd.grad(total / 35, (hidden, weight, bias))])
    for plain, scaled in zip(*results):
        assert (scaled.double().norm() / plain.double().norm()).item() == pytest.approx(factor, abs=5e-4)
