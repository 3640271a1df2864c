"""FlexAttention's CUDA kernels, forward and backward. On CPU it has no backward pass, and eagerly no blocks."""

import pytest

from tests.cuda import launch

ROUNDING = 5e-3  # of float16
SOUND = {
    "causal": ("attention_errors", {}),
    "chunks": ("attention_errors", {"chunk": 150}),
    "bidirectional": ("attention_errors", {"causal": False}),
    "shared prefixes": ("attention_errors", {"shared_lens": [[0, 257, 150]], "window": 256}),
    "the Decoder": ("model_errors", "Decoder"),
    "transformers, with a window": ("model_errors", "transformers"),
    "a soft cap": ("model_errors", "soft cap"),
    "sinks": ("model_errors", "sinks"),
}


@pytest.mark.skipif(bool(obstacle := launch.obstacle("interpreter")), reason=str(obstacle))
def test_flex_on_cuda_equals_a_dense_mask(subtests):
    planted = {"planted": ("attention_errors", {}, "full_q_num_blocks")}
    errors = launch.call("interpreter", "tests.cuda.interpreted_runs:each", SOUND | planted)
    for name in SOUND:
        with subtests.test(name):
            assert all(error < ROUNDING for error in errors[name]), errors[name]
    # Only the gradients of keys and values read that list, so no check of the forward pass could see it.
    assert [error < ROUNDING for error in errors["planted"]] == [True, True, False, False]
