"""The package's public names, and the conventions of docs/python.md that a signature shows.

After a deliberate change: python tests/python/test_api.py > tests/python/api.txt
"""

import inspect
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import pytest

import dropforge

ROOT = Path(dropforge.__file__).parent
PATHS = (x.relative_to(ROOT.parent).with_suffix("") for x in ROOT.rglob("*.py"))
NAMES = sorted(".".join(path.parts).removesuffix(".__init__") for path in PATHS)
MODULES = [import_module(name) for name in NAMES if "._" not in name]


def exported(module):
    return [(name, getattr(module, name)) for name in getattr(module, "__all__", [])]


def parameters(function):
    signature = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return str(inspect.Signature(bare))


def described(module, name, x):
    """A peer's signature is compared with the peer's own, elsewhere."""
    if "compat" in module.__name__ or inspect.ismodule(x):
        yield name
    elif words := get_args(x):
        yield f"{name} = {' | '.join(getattr(word, '__name__', repr(word)) for word in words)}"
    elif callable(x):
        yield name + parameters(x)
    else:
        yield f"{name} = {x!r}"
    if inspect.isclass(x) and x.__module__ == module.__name__ and "compat" not in x.__module__:
        for key, member in vars(x).items():
            if isinstance(member, property):
                yield f"{name}.{key}"
            elif not key.startswith("_") and callable(getattr(x, key)):
                yield f"{name}.{key}{parameters(getattr(x, key))}"


def surface():
    for module in MODULES:
        yield module.__name__
        for name, x in sorted(exported(module)):
            yield from (f"  {line}" for line in described(module, name, x))


def test_the_version_is_the_distributions():
    assert dropforge.__version__ == version("dropforge")


def test_the_surface_is_the_one_on_record():
    assert [*surface()] == Path(__file__).with_name("api.txt").read_text().splitlines()


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_what_a_module_defines_is_listed_or_private(module):
    own = {
        name
        for name, x in vars(module).items()
        if getattr(x, "__module__", None) == module.__name__ and not name.startswith("_")
    }
    assert own <= {name for name, _ in exported(module)}


@pytest.mark.parametrize(
    "module", [x for x in MODULES if "compat" not in x.__name__], ids=lambda module: module.__name__
)
def test_shared_arguments_agree(module):
    defaults = {"max_sms": 0, "backend": "auto", "workspace": None}
    for name, function in exported(module):
        if not inspect.isfunction(function):
            continue
        found = inspect.signature(function).parameters
        for key in found.keys() & {"out", "dtype", *defaults}:
            assert found[key].kind is inspect.Parameter.KEYWORD_ONLY, (name, key)
            assert key not in defaults or found[key].default == defaults[key], (name, key)
        assert "backend" not in found or [*found][-1] == "backend", name


if __name__ == "__main__":
    print(*surface(), sep="\n")
