"""Each example runs, saves its pictures, and shows what it says that it shows."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    plt = pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")

    def run(name, *arguments, pictures):
        folder = tmp_path / "new" / "folder"
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), str(folder)])
        found = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert capsys.readouterr().out
        assert [plt.imread(path).std() > 0.05 for path in folder.iterdir()] == [True] * pictures
        return found

    yield run
    plt.close("all")


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in EXAMPLES.glob("*.py"))


def test_demo(run):
    pytest.importorskip("xgboost")
    result = run("demo", pictures=1)["result"]
    assert result.engine == "forest"
    assert set(result.to_frame().index[:5]) == {"x0", "x1", "x2", "x3", "x4"}


def test_credit(run, tmp_path):
    pytest.importorskip("xgboost")
    random = np.random.default_rng(0)
    columns = ["INCOME", "DEBT", "R_EXPENDITURE", "R_ENTERTAINMENT", "SAVINGS"]
    data = pd.DataFrame(random.random((300, 5)), columns=columns)
    data["CAT_GAMBLING"] = random.choice(["No", "Low", "High"], len(data))
    data["CREDIT_SCORE"] = (600 + 100 * data.INCOME - 200 * data.DEBT).astype(int)
    data.to_csv(tmp_path / "credit.csv", index=False)
    result = run("credit", tmp_path / "credit.csv", pictures=2)["result"]
    assert list(result.to_frame().index[:2]) == ["DEBT", "INCOME"]


def test_claims(run):
    pytest.importorskip("xgboost")
    found = run("claims", pictures=1)
    result, without = found["result"].to_frame(), found["without"].to_frame()
    assert found["result"].engine == "forest"
    assert set(result.index[result["lower"] > 0]) == {"age", "power", "town"}
    assert result.loc["age", "importance"] > 3 * without.loc["age", "importance"]


def test_wide_table(run):
    found = run("wide_table", pictures=1)
    kept, real = set(found["selected"]), set(found["real"])
    assert len(kept & real) >= 7 and len(kept - real) <= 1
    assert found["narrow_error"] < 0.8 * found["wide_error"]


def test_classifier(run):
    assert run("classifier", pictures=2)["result"].to_frame()["lower"].max() > 0


def test_subgroups_and_models(run):
    found = run("subgroups_and_models", pictures=2)
    places, models = found["subgroups"].to_frame(), found["comparison"].to_frame()
    assert places.loc["distance", "town"] > 10 * places.loc["distance", "country"]
    assert models.loc["age", "boosted"] > 10 * models.loc["age", "linear"]


def test_correlated_features(run):
    conditional = run("correlated_features", pictures=1)["result"].to_frame()["importance"]
    assert conditional["age"] > 10 * conditional[["height", "arm span"]].max()


def test_torch_loop(run):
    torch = pytest.importorskip("torch")
    with torch.random.fork_rng(devices=[]):
        found = run("torch_loop", pictures=1)
        random_state = torch.get_rng_state()
        plain, _ = found["train"](with_importances=False)
        assert torch.get_rng_state().equal(random_state)
    history, watched = found["history"].to_frame(), found["network"]
    assert list(history) == [1, 2, 3, 4, 5, 6]
    assert set(history[6].nlargest(3).index) == {"usage[0]", "usage[1]", "account[0]"}
    assert watched.training
    assert all(own.equal(plain.state_dict()[key]) for key, own in watched.state_dict().items())
