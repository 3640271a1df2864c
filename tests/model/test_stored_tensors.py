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
