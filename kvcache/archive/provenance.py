"""Which code ran, and on what."""

import json
import os
import platform
import subprocess
import time
from datetime import UTC, datetime
from importlib import metadata

import numpy as np
from threadpoolctl import threadpool_info

from kvcache.archive.format import PACKAGE, sha256, source_names
from kvcache.archive.schema import Provenance


def provenance() -> Provenance:
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    commit, dirty = _commit()
    return Provenance(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        commit=commit,
        dirty=dirty,
        python=platform.python_version(),
        numpy=np.__version__,
        blas=f"{blas['name']} {blas.get('version', '')}".strip(),
        threads={pool["internal_api"]: pool["num_threads"] for pool in threadpool_info()},
        system=f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        timer_resolution_s=time.get_clock_info("perf_counter").resolution,
        sources={name: sha256(PACKAGE.parent / name) for name in source_names(PACKAGE)},
    )


def _commit() -> tuple[str | None, bool | None]:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=PACKAGE, capture_output=True, check=True).stdout.decode()

    try:
        # An installed package may lie inside someone else's repository, untracked.
        git("ls-files", "--error-unmatch", "__init__.py")
        return git("rev-parse", "HEAD").strip(), bool(git("status", "--porcelain", "--", "."))
    except (OSError, subprocess.CalledProcessError):
        pass
    for installed in metadata.distributions(name="kvcache", path=[str(PACKAGE.parent)]):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if "vcs_info" in origin:
            return origin["vcs_info"]["commit_id"], False
    return None, None
