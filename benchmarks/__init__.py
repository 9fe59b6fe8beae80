"""The asv suite. It runs against old commits too: see docs/studies.md before adding an import."""

from .support import check_environment

check_environment()
