"""What all entry points have in common: options, warnings and documented examples."""

import ast
import dataclasses
import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import gpu_pfi
from gpu_pfi import importance
from gpu_pfi.integrations import sklearn as drop_in
from gpu_pfi.options import OptionKeywords, Options

PACKAGE = Path(gpu_pfi.__file__).parent
X = np.random.default_rng(0).normal(size=(200, 3))
Y = X @ [1.0, 2.0, 3.0]


def examples():
    """By the source, as `doctest` skips a class that names another module as its own."""
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text = ast.get_docstring(node) or ""
                if any(">>> " in line and "+SKIP" not in line for line in text.splitlines()):
                    yield pytest.param(module, text, id=f"{module}.{getattr(node, 'name', '')}")


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*LeafSpec")
@pytest.mark.parametrize(("module", "text"), list(examples()))
def test_documented_examples_run(module, text):
    names = vars(pytest.importorskip(module) if "integrations" in module else import_module(module))
    example = doctest.DocTestParser().get_doctest(text, names, module, None, 0)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed


def test_every_list_of_the_options_agrees(monkeypatch):
    function = gpu_pfi.permutation_importance
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert defaults == dataclasses.asdict(Options())
    assert {name: get_type_hints(function)[name] for name in defaults} == get_type_hints(
        OptionKeywords
    )
    assert set(defaults) <= set(inspect.getdoc(function).splitlines())

    passed, given = {}, {name: object() for name in defaults}
    data = importance.prepare(X, Y, {})
    monkeypatch.setattr(importance, "prepare", lambda X, y, all_: passed.update(all_) or data)
    function(Ridge().fit(X, Y), X, Y, **given)
    assert passed == given


def test_an_evaluator_is_only_made_and_called():
    assert not [name for name in dir(gpu_pfi.Evaluator(X, Y)) if not name.startswith("_")]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: gpu_pfi.permutation_importance(model, X, Y),
        lambda model: gpu_pfi.Evaluator(X, Y)(model),
        lambda model: gpu_pfi.compare_models({"one": model}, X, Y),
        lambda model: gpu_pfi.compare_subgroups(model, X, Y, X[:, 0] > 0),
        lambda model: drop_in.permutation_importance(model, X, Y),
    ],
    ids=["function", "evaluator", "models", "subgroups", "drop-in"],
)
def test_a_fallback_warning_points_at_the_users_line(call, monkeypatch):
    model, plain = Ridge().fit(X, Y), Ridge.predict
    monkeypatch.setattr(Ridge, "predict", lambda self, X: 1.01 * plain(self, X))
    with pytest.warns(gpu_pfi.FallbackWarning) as caught:
        call(model)
    places = {(each.filename, each.lineno) for each in caught}
    assert places == {(__file__, call.__code__.co_firstlineno)}


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_fallback_warning_in_training_points_at_the_fit(library, monkeypatch):
    trainer = pytest.importorskip(library)
    callback = import_module(f"gpu_pfi.integrations.{library}").ImportanceCallback
    monkeypatch.setattr("gpu_pfi.models.parsed.read", lambda model, *_: model.renamed_attribute)
    callbacks = [callback(X, Y, every=2)]
    with pytest.warns(gpu_pfi.FallbackWarning) as caught:
        if library == "xgboost":
            trainer.XGBRegressor(n_estimators=2, callbacks=callbacks).fit(X, Y)
        else:
            trainer.LGBMRegressor(n_estimators=2, verbose=-1).fit(X, Y, callbacks=callbacks)
    assert {each.filename for each in caught} == {__file__}


def test_the_version_is_the_latest_in_the_changelog():
    changes = (PACKAGE.parent / "CHANGELOG.md").read_text("utf-8")
    assert re.search(r"^## ([0-9.]+)$", changes, re.MULTILINE)[1] == gpu_pfi.__version__
