import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

LINT = (
    "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
)


@pytest.mark.parametrize(
    ("file", "wrong_import"),
    [
        ("errors.py", ""),
        ("policies/paged.py", "import kvcache.index.tree"),
        ("index/tree.py", "from kvcache.models import decoder"),
        ("models/decoder.py", "from ..store import store"),
        ("audit/lru.py", "def late():\n    from kvcache.policies import classic"),
        ("replay/sweep.py", "from kvcache import Store"),
        ("cli/replay.py", "import kvcache.index.build"),
    ],
)
def test_the_layers_hold_and_a_wrong_import_is_caught(tmp_path, file, wrong_import):
    shutil.copytree(ROOT / "kvcache", tmp_path / "kvcache")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "kvcache" / file).open("a") as source:
        source.write(f"{wrong_import}\n")
    done = subprocess.run(
        [sys.executable, "-c", LINT], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == bool(wrong_import), done.stdout
    assert ("BROKEN" in done.stdout) == bool(wrong_import)


def test_the_library_needs_only_numpy():
    program = (
        "import sys, numpy.random; before = set(sys.modules); from kvcache import *;"
        "Store(9999).query('a', Decoder(), [1] * 9); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names - {"numpy"} == {
        "kvcache"
    }
