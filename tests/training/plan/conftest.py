import pytest
import torch

from tests.training.releases import CHAT_TOKENS, CHATML, release, write_tokenizer


@pytest.fixture(autouse=True)
def trainer_in_this_process(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    yield
    if torch.distributed.is_initialized():  # after a crash
        torch.distributed.destroy_process_group()


@pytest.fixture
def base():
    """A pretrained model in the folder `base`, with 512 positions and a chat template."""
    release("llama", vocab_size=512, num_hidden_layers=1)
    write_tokenizer("base", CHAT_TOKENS, chat_template=CHATML)
    return "--checkpoint.initial_load_path base"
