"""The command with which users check their card."""

from typing import get_args

import pytest

from gpu_pfi import selfcheck
from gpu_pfi.backend.device_choice import count_gpus
from gpu_pfi.options import EngineName

SMALL = ["--rows", "200", "--columns", "6"]


@pytest.fixture(autouse=True)
def quick_fits(monkeypatch):
    monkeypatch.setattr(selfcheck, "FITTED_ROWS", 100)


def test_every_engine_agrees(device, capsys):
    assert selfcheck.main(["--device", device, *SMALL]) == 0
    rows = capsys.readouterr().out.splitlines()[2:]
    assert {row[20:32].strip() for row in rows} == set(get_args(EngineName))
    assert all(row[32:].startswith("yes") for row in rows)


@pytest.mark.parametrize("loop", [lambda *_: 1 / 0, lambda predict, X, y, donors: abs(X[0])])
def test_a_failure_or_a_wrong_score_is_shown_and_fails_the_command(loop, monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "_loop", loop)
    assert selfcheck.main(["--device", "cpu", *SMALL]) == 1
    assert capsys.readouterr().out.count(" NO ") == len(selfcheck.trials())


def test_a_missing_card_gets_the_install_line(capsys):
    with pytest.raises(SystemExit):
        selfcheck.main(["--device", f"cuda:{count_gpus()}"])
    assert "pip install" in capsys.readouterr().err
