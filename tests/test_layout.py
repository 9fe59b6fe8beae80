import ast
import subprocess
import sys

from tests.support import ROOT

# Data flows down this list, so a folder imports only from its own line and those above.
LAYERS = [
    {"errors", "files", "units", "tokens", "stats"},
    {"traces"},
    {"models"},
    {"store", "policies", "pretrained"},
    {"measure"},
    {"archive"},
    {"audit", "report"},
    {"cli", "__main__", "__init__"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def test_imports_point_against_the_flow():
    for path in (ROOT / "kvcache").rglob("*.py"):
        own = path.relative_to(ROOT / "kvcache").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("kvcache."):
                assert DEPTH[node.module.split(".")[1]] <= DEPTH[own], f"{path}: {node.module}"


def test_the_library_needs_only_numpy():
    program = (
        "import sys, numpy.random; before = set(sys.modules); from kvcache import *;"
        "Store(9999).query('a', Decoder(), [1] * 9); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names - {"numpy"} == {
        "kvcache"
    }
