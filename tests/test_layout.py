"""The allowed directions of imports, and the correspondence between tests and modules."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pretrain

TEST_ROOT = Path(__file__).parent
PACKAGE_ROOT = TEST_ROOT.parent / "pretrain"

# A package imports only from the levels below its own.
LEVELS = [
    ["demo"],
    ["cli"],
    ["api"],
    ["training", "retrieval"],
    ["evaluation"],
    ["inference"],
    ["tasks"],
    ["planner", "generation", "conversion"],
    ["models"],
    ["kernels", "runs"],
    ["sharding"],
    ["data", "launchers"],
    ["distributed", "config"],
    ["utils"],
    ["errors"],
]
LEVEL_BY_PACKAGE = {package: level for level, packages in enumerate(LEVELS) for package in packages}

JAX_FREE_PACKAGES = ["cli", "retrieval", "data", "launchers", "distributed", "config", "utils", "errors"]
JAX_MODULES = ["distributed/runtime.py", "distributed/jax_internal.py"]  # the exceptions within those packages

FORBIDDEN_IMPORTS = {
    "training": r"pretrain\.tasks\.(heads|objectives)\.(?!base|registry|encoding)",  # any concrete task
    "models": r"pretrain\.(data|runs|kernels\.cpu)\b",
    "retrieval": r"pretrain\.(evaluation|inference|models|conversion)\b",
}


def list_imports(path):
    """Return the dotted name of everything that a file imports, including imports inside functions."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
    return names


def list_package_imports(package):
    """Return (file, imported name) pairs for a top-level package or module."""
    paths = [*PACKAGE_ROOT.glob(f"{package}/**/*.py"), *PACKAGE_ROOT.glob(f"{package}.py")]
    return [(path.relative_to(PACKAGE_ROOT).as_posix(), name) for path in paths for name in list_imports(path)]


def test_every_package_has_a_level_and_shadows_no_public_name():
    paths = [*PACKAGE_ROOT.glob("[!_]*.py"), *(path.parent for path in PACKAGE_ROOT.glob("*/__init__.py"))]
    assert {path.stem for path in paths} == set(LEVEL_BY_PACKAGE)
    assert not set(LEVEL_BY_PACKAGE) & set(pretrain.__all__)


@pytest.mark.parametrize("package", LEVEL_BY_PACKAGE)
def test_package_imports_only_from_lower_levels(package):
    for file, name in list_package_imports(package):
        if match := re.match(r"pretrain\.(\w+)", name):
            imported_level = LEVEL_BY_PACKAGE.get(match[1], LEVEL_BY_PACKAGE["api"])  # or a name in `pretrain.__all__`
            assert match[1] == package or imported_level > LEVEL_BY_PACKAGE[package], f"{file} imports {name}"


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_package_has_no_forbidden_import(package):
    assert not [pair for pair in list_package_imports(package) if re.match(FORBIDDEN_IMPORTS[package], pair[1])]


def test_jax_free_packages_do_not_import_jax_even_indirectly():
    paths = [
        path.relative_to(PACKAGE_ROOT)
        for package in JAX_FREE_PACKAGES
        for path in PACKAGE_ROOT.glob(f"{package}/**/*.py")
    ]
    modules = [".".join(path.with_suffix("").parts) for path in paths if path.as_posix() not in JAX_MODULES]
    script = "".join(f"import pretrain.{module}\n" for module in modules) + "import sys; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    for package in JAX_FREE_PACKAGES:
        for file, name in list_package_imports(package):
            assert file in JAX_MODULES or not re.match(r"(jax|flax|optax)\b", name), f"{file} imports {name}"


def test_private_jax_modules_are_imported_in_two_files():
    imports = [pair for package in LEVEL_BY_PACKAGE for pair in list_package_imports(package)]
    files = {file for file, name in imports if name.startswith("jax._src")}
    assert files == {"distributed/jax_internal.py", "kernels/attention/cudnn.py"}


def test_unit_tests_mirror_the_package():
    for path in (TEST_ROOT / "unit").rglob("*.py"):
        module = PACKAGE_ROOT / path.parent.relative_to(TEST_ROOT / "unit") / path.stem.removeprefix("test_")
        assert module.with_suffix(".py").is_file() or module.is_dir(), f"{path} has no module {module}"
    assert {path.name for path in TEST_ROOT.glob("*.py")} == {"conftest.py", "test_layout.py"}


def test_no_test_module_imports_another():
    for path in TEST_ROOT.rglob("*.py"):
        assert not [name for name in list_imports(path) if re.search(r"(^|\.)test_\w+\.", f"{name}.")], path
