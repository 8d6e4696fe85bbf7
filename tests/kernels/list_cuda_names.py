"""Prints as JSON whether each CuPy, cuBLAS and CUDA driver name that the package uses exists.

These libraries import without a GPU. It runs in a subprocess, since importing CuPy affects other libraries.
"""

import ast
import json
from operator import attrgetter
from pathlib import Path

import cupy
from cuda.bindings import driver

import gpu_birch

ROOT_OBJECTS = {"cupy": cupy, "driver": driver, "cublas": cupy.cuda.cublas}


def find_dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            parts = ast.unparse(node).split(".")
            if parts[0] in ROOT_OBJECTS and all(map(str.isidentifier, parts)):
                yield ".".join(parts)


def is_defined(dotted_name):
    root, _, attributes = dotted_name.partition(".")
    try:
        attrgetter(attributes)(ROOT_OBJECTS[root])
    except AttributeError:
        return False
    return True


if __name__ == "__main__":
    paths = Path(gpu_birch.__file__).parent.rglob("*.py")
    names = {name for path in paths for name in find_dotted_names(path.read_text("utf-8"))}
    print(json.dumps({name: is_defined(name) for name in sorted(names)}))
