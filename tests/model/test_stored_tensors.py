"""Reading a model's tensors one by one takes time in proportion to their number, and does not keep them."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from torchtitan_packing.model.hf_files import StoredTensors


def test_the_header_of_a_file_of_many_experts_is_not_parsed_for_each(tmp_path, monkeypatch):
    experts = {f"experts.{number}.weight": torch.full((2, 2), float(number)) for number in range(200)}
    save_file(experts, tmp_path / "model.safetensors")
    opening = Mock(wraps=safe_open)
    monkeypatch.setattr("torchtitan_packing.model.hf_files.safe_open", opening)
    torch.testing.assert_close(dict(StoredTensors(tmp_path)), experts)
    assert opening.call_count <= 2


def test_listing_the_tensors_maps_one_of_each_kind(tmp_path, monkeypatch):
    """Mapping a tensor brings the pages around its start into memory, which for many experts is much."""
    tensors = {f"experts.{number}.weight": torch.ones(2, 3) for number in range(20)}
    tensors |= {"turned": torch.ones(3, 2), "narrow": torch.ones(2, 3).bfloat16()}
    save_file(tensors, tmp_path / "model.safetensors")
    opened = Mock(wraps=safe_open(tmp_path / "model.safetensors", "pt"))
    monkeypatch.setattr("torchtitan_packing.model.hf_files.safe_open", lambda *_, **__: opened)
    listed = {key: (tensor.shape, tensor.dtype) for key, tensor in StoredTensors(tmp_path).on_meta.items()}
    assert listed == {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    assert opened.get_tensor.call_count == 3


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="It reads Linux's list of mappings.")
def test_tensors_that_were_read_leave_memory(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({f"weight{number}": torch.ones(1 << 20) for number in range(20)}, file)

    def resident_mb():
        mappings = Path("/proc/self/smaps").read_text().split(str(file))[1:]
        return sum(int(mapping.split("Rss:")[1].split()[0]) for mapping in mappings) / 1024

    stored = StoredTensors(tmp_path)
    for key in stored:
        tensor = stored[key]
        assert tensor.sum() == 1 << 20
        assert 4 <= resident_mb() < 40
