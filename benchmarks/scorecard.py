"""How far the simulator's predictions are from measurements of real servers."""

from typing import Any

from . import fitting, llm_d, measurements
from .support import measures, need

_PUBLISHED_OFFLOADING_GAIN = 331 / 115


def _error(runs: list[measurements.Measured], measure: str, constants: Any = None) -> float:
    times = [
        measurements.predicted(run, measurements.datasheet_profile(run, constants)) for run in runs
    ]
    return round(measurements.mean_error(runs, times, measure), 4)


class Datasheet:
    params = (measurements.SETS, ["ttft_p50_s", "ttft_p95_s", "output_token_p50_s"])
    param_names = ("measurements", "measure")
    version = "1"

    def setup(self, name: str, measure: str) -> None:
        self.runs = measurements.measured_runs(name)

    @measures("Error of a prediction from the data sheet", "share")
    def track_prediction_error(self, name: str, measure: str) -> float:
        """The mean over a set's runs, with the constants that ship. They were fitted to these."""
        return _error(self.runs, measure)


class LeftOut:
    params, param_names = Datasheet.params, Datasheet.param_names
    version = "1"
    timeout = 1800

    def setup_cache(self) -> dict[str, Any]:
        """For each GPU, the constants that the other GPUs' runs give."""
        try:
            runs = [run for name in measurements.SETS for run in measurements.measured_runs(name)]
            need("scipy")
        except NotImplementedError:
            return {}
        return {gpu: fitting.fit_without(gpu, runs) for gpu in {run.gpu for run in runs}}

    def setup(self, constants: dict[str, Any], name: str, measure: str) -> None:
        if not constants:
            raise NotImplementedError("this needs KVCACHE_MEASURED, SciPy and the simulator")
        self.runs = measurements.measured_runs(name)

    @measures("Error on a GPU that the fit has not seen", "share")
    def track_prediction_error(self, constants: dict[str, Any], name: str, measure: str) -> float:
        """The mean over a set's runs, with constants that were fitted to the other GPUs alone."""
        return _error(self.runs, measure, constants[self.runs[0].gpu])


class PublishedFleet:
    version = "1"

    @measures("Error in what a host tier adds to a fleet's throughput", "share")
    def track_prediction_error(self) -> float:
        """Against llm-d's published gain, which no fit has seen."""
        return round(abs(llm_d.offloading_gain() / _PUBLISHED_OFFLOADING_GAIN - 1), 4)
