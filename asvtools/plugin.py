"""What asv.conf.json loads for every asv command."""

from asvtools.hooks import catalogue, comparing, migration, paths, regressions, running
from asvtools.site import publisher as publisher  # asv finds it among its own class's subclasses

for hook in (migration, catalogue, running, comparing, paths, regressions):
    hook.install()
