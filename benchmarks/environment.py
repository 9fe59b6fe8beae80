"""What each environment really ran."""

import numpy as np

from .support import measures


class Environment:
    version = "1"

    @measures("NumPy version", "version")
    def track_numpy_version(self) -> int:
        """2.2.6 reads as 20206. It names the release behind the environment that has no pin."""
        version = np.lib.NumpyVersion(np.__version__)
        return version.major * 10_000 + version.minor * 100 + version.bugfix
