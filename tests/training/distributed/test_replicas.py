import warnings
from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.training.launch import train
from tests.training.one_rank import one_rank
from torchtitan_packing import compat

JOB = "--training.steps 2 --training.local_batch_size 1 --training.global_batch_size 12"


def announce_all_reduces_of_gradients():
    all_reduce = dist.all_reduce

    def announced(tensor, *args, **options):
        if dist.get_rank() == 0 and tensor.numel() > 1000:
            print("gradients cross replicas", flush=True)
        return all_reduce(tensor, *args, **options)

    dist.all_reduce = announced


@pytest.mark.parametrize("ranks", [2, 4])
def test_replicas_sum_their_gradients_once_a_step(tmp_path, ranks):
    flags = "--parallelism.data_parallel_replicate_degree 2"
    run = train(tmp_path / "hsdp", JOB, flags, ranks=ranks, prepare=announce_all_reduces_of_gradients)
    # In each of two steps: two blocks, the embedding and the root.
    assert run.output.count("gradients cross replicas") == 2 * 4
    alone = train(tmp_path / "alone", JOB)
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx(alone.column(key), rel=1e-5)


def test_setting_a_timeout_calls_nothing_that_is_deprecated():
    with one_rank(), warnings.catch_warnings(record=True, action="always") as caught:
        compat.set_group_timeout(dist.group.WORLD, timedelta(seconds=7))
    assert not caught
