"""asv makes a folder of every parameter of a run, which takes paths past Windows's limit of 260."""

from asv.commands.publish import Publish
from asv.config import Config
from asv.machine import Machine
from asv.repo import Repo
from asv.results import Results

_asv_iter_results = Publish.iter_results
_ALWAYS_SHOWN = {"machine", "python", "numpy"}
# The machine's name stands for these, and its button on the site shows them.
_HARDWARE = {name for name, _ in Machine.fields} - _ALWAYS_SHOWN


def _iter_results(conf: Config, repo: Repo, range_spec: str | None = None) -> list[Results]:
    """Each keeps only the parameters that tell runs apart."""
    runs: list[Results] = list(_asv_iter_results(conf, repo, range_spec))
    for column in ("params", "env_vars"):
        settings = [getattr(results, column) for results in runs]
        names = set().union(*settings)
        values = {name: {own.get(name) for own in settings} for name in names}
        for own in settings:
            for name in own.keys() - _ALWAYS_SHOWN:
                if name in _HARDWARE or len(values[name]) == 1:
                    del own[name]
    return runs


def install() -> None:
    Publish.iter_results = staticmethod(_iter_results)
