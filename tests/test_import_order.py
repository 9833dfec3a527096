"""What may import what: between the five packages, and between the parts of each."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BUNDLE_FORMAT = [
    "bundle",
    "backends.step",
    "lora.peft_config",
    "options",
    "sampling.params",
    "text.token_bytes",
    "text.tokenizer",
]
MAY_IMPORT = {
    "cli": ["export", "runtime", "server", "trt_plugins"],
    "export": ["trt_plugins", *(f"runtime.{part}" for part in [*BUNDLE_FORMAT, "errors", "util"])],
    "export/verify/compare.py": ["runtime"],  # it runs the bundle
    "runtime": [],
    "runtime/backends/tensorrt": ["trt_plugins"],
    "server": ["runtime"],
    "trt_plugins": [],
}
PACKAGES = [folder for folder in MAY_IMPORT if "/" not in folder]
# A part may import only those before it. In the server, a new protocol goes beside openai.
ORDER = {
    "export": "options tensors model quantization checkpoint tokenizer graph targets verify atomic_folder room "
    "source_model pipeline rebuild rebuild_worker __init__",
    "runtime": "errors util bundle options lora protocol sampling text grammar backends engine frontend resolve "
    "results llm __init__",
    "server": "stream_formats errors options threads page monitoring engine http "
    "starting request_limits image_requests model models turns openai responses anthropic retrieval "
    "operator_routes app batch serve",
    "cli": "settings schema api_client models bench commands ray_serve arguments main __main__",
}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts)


@pytest.fixture(scope="module")
def imports():
    """Each module, and those of ours that it imports anywhere in its file."""
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    modules = set(map(module_name, files))

    def imported_by(file):
        package = ".".join(("enginebox", *file.relative_to(ROOT).parent.parts))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("enginebox") for alias in node.names), file
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names if source.startswith("enginebox") else ():
                    name = f"{source}.{alias.name}".removeprefix("enginebox.")
                    parent = name.rpartition(".")[0]
                    choices = [name, f"{name}.__init__", parent, f"{parent}.__init__"]
                    yield next(choice for choice in choices if choice in modules)

    return {module_name(file): set(imported_by(file)) for file in files}


def test_each_package_imports_only_what_it_may(imports):
    def is_allowed(user, used):
        file = Path(user.replace(".", "/") + ".py")
        rows = [allowed for folder, allowed in MAY_IMPORT.items() if file.is_relative_to(folder)]
        return any(f"{used}.".startswith(f"{prefix}.") for allowed in rows for prefix in allowed)

    pairs = [(user, used) for user in imports for used in imports[user]]
    crossings = [(user, used) for user, used in pairs if user.split(".")[0] != used.split(".")[0]]
    assert crossings
    assert [pair for pair in crossings if not is_allowed(*pair)] == []


@pytest.mark.parametrize("package", ORDER)
def test_each_part_imports_only_earlier_ones(imports, package):
    def place(module):
        return ORDER[package].split().index(module.split(".")[1])

    pairs = [(user, used) for user in imports for used in imports[user]]
    inside = [pair for pair in pairs if all(module.startswith(f"{package}.") for module in pair)]
    assert inside
    assert [(user, used) for user, used in inside if place(used) > place(user)] == []


def test_no_modules_import_each_other_in_a_circle(imports):
    order = graphlib.TopologicalSorter(imports).static_order()  # a CycleError names the circle
    assert set(order) == set(imports)
