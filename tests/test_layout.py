"""Imports run one way, and optional packages load only on use."""

import ast
import configparser
import functools
import graphlib
import itertools
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import gpytorch
import torch
from linear_operator import LinearOperator

import gpytorch_affine

ROOT = Path(gpytorch_affine.__file__).parent


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imported_parts(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in nodes_of(path):
        if isinstance(node, ast.ImportFrom) and node.level and node.module != "_gpytorch.private":  # It is a leaf.
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_between_parts_have_no_cycle():
    needs = {}
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        needs.setdefault(part, set()).update(set(imported_parts(path)) - {part})
    layers = ["_support", "_matrices", "maps", "_covariances", "_planning", "_priors", "_inference", "_gpytorch"]
    layers += ["_models", "_fit"]
    for lower, upper in itertools.pairwise(layers):
        needs[upper].add(lower)
    assert set(layers) <= set(graphlib.TopologicalSorter(needs).static_order())  # A cycle raises, with its parts.


def test_importing_loads_no_optional_package():
    program = "import sys, gpytorch_affine; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"botorch", "geopandas", "matplotlib", "pandas", "shapely", "xarray"} & set(loaded)


def test_every_imported_package_is_declared():
    declared = configparser.ConfigParser()
    declared.read(ROOT.parent / "setup.cfg")
    extras = declared["options.extras_require"]
    lists = [
        declared["options"]["install_requires"],
        *(extras[name] for name in ("plot", "xarray", "botorch", "polygons")),
    ]
    nodes = [node for path in ROOT.rglob("*.py") for node in nodes_of(path)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    imported = {name.partition(".")[0] for name in names} - {ROOT.name, *sys.stdlib_module_names}
    assert imported <= set(re.findall(r"(\w+)>=", "".join(lists)))


def private_names(root):
    """The private functions, classes and attributes that the code in a folder defines."""
    text = "".join(path.read_text(encoding="utf-8") for path in root.rglob("*.py") if path.name != "private.py")
    return {
        *re.findall(r"(?:def|class) (_[a-zA-Z]\w*)", text),
        *re.findall(r"\.(_[a-z]\w*)(?=[\w.,: |\[\]]* = )", text),
    }


def test_the_hosts_private_names_are_in_one_file():
    home = ROOT / "_gpytorch" / "private.py"
    theirs = private_names(Path(gpytorch.__file__).parent) - {*dir(LinearOperator), *dir(torch.nn.Module())}
    barred = (theirs - private_names(ROOT)) | (theirs & set(re.findall(r"\W(_\w+)", home.read_text(encoding="utf-8"))))
    found = []
    for path in set(ROOT.rglob("*.py")) - {home}:
        for node in nodes_of(path):
            if isinstance(node, ast.ImportFrom) and not node.level and not node.module.startswith(ROOT.name):
                found += [(path.name, alias.name) for alias in node.names if "._" in f"{node.module}.{alias.name}"]
            elif isinstance(node, ast.Attribute) and node.attr in barred:
                found.append((path.name, ast.unparse(node)))
    assert not found
