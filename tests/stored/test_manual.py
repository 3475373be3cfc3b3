"""The code of 0.2.0's manual keeps running, until CHANGELOG.md says why it cannot."""

import shlex

import pytest

from curvopt.bench import cli
from tests.pages import ROOT, code, read, sections

pytestmark = pytest.mark.slow
MANUAL = "tests/stored/0.2.0/manual"
PAGES = sorted(f"{MANUAL}/{page.name}" for page in (ROOT / MANUAL).iterdir())
RECIPES = sections(f"{MANUAL}/recipes.md")
FITS = sections(f"{MANUAL}/quasi-newton.md")
COMMANDS = [line for page in PAGES for line in code(read(page), "sh").splitlines()]


def run(*blocks):
    scope = {}
    for block in blocks:
        exec(block, scope)
    return scope


def test_the_readme_runs_after_the_changelogs_upgrade_step():
    old = code(read(f"{MANUAL}/README.md"))
    with pytest.raises(TypeError, match="needs `value`"):
        run(old)
    assert "update(grads, state, params, value=value)" in read("CHANGELOG.md")
    scope = run(old.replace("state, params)", "state, params, value=loss(params))"))
    assert scope["loss"](scope["params"]) < 1e-3


@pytest.mark.parametrize("page", ["compare", "diagnostics", "kronecker"])
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = run(code(read(f"{MANUAL}/{page}.md")))
    if page == "compare":
        assert scope["result"].standings["kronecker"].loss < 0.3
    elif page == "kronecker":
        assert scope["state"][0].count == 0
    else:
        assert scope["loss"](scope["params"]) < 1e-3


# The block for several processes calls JAX alone.
@pytest.mark.parametrize(
    "title", sorted(RECIPES.keys() - {"Set-up", "Several processes"})
)
def test_recipes(title):
    needs = [RECIPES["Sharded parameters under jit"]] * ("Orbax" in title)
    scope = run(RECIPES["Set-up"], *needs, RECIPES[title])
    batch = scope["batches"][0]
    if "network" in scope:
        logits = scope["jax"].vmap(scope["network"])(batch[0])
        assert scope["cross_entropy"](logits, batch[1]) < 2.1
    else:
        assert scope["loss"](scope["jax"].device_get(scope["params"]), batch) < 2.1


@pytest.mark.parametrize("title", sorted(FITS.keys() - {"Recipes"}))
def test_fits(title):
    scope = run(FITS["Recipes"], FITS["A loop that stops itself"], FITS[title])
    rate = scope["fitted"]["rate"].ravel()[0]
    assert rate == pytest.approx(0.5 if title == "Bounds" else 0.7, rel=1e-3)


@pytest.mark.parametrize("line", [x for x in COMMANDS if x.startswith("curvopt ")])
def test_commands_parse(line):
    words = shlex.split(line)[1:]
    command, *_ = cli.app.parse_args(words, exit_on_error=False)
    assert command.__name__ in words[:2]
