from scripts.bench import released


def test_one_released_model_passes_every_check(monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert released.main(["Mixtral"]) == 0
    assert "| Mixtral-8x7B | " in capsys.readouterr().out
