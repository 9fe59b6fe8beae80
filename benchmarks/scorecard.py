"""How far the simulator's predictions are from measurements of real servers."""

from . import llm_d, measurements
from .support import measures

_PUBLISHED_OFFLOADING_GAIN = 331 / 115


class Datasheet:
    params = (measurements.SETS, ["ttft_p50_s", "ttft_p95_s", "output_token_p50_s"])
    param_names = ("measurements", "measure")
    version = "1"

    def setup(self, name: str, measure: str) -> None:
        self.runs = measurements.measured_runs(name)

    @measures("Error of a prediction from the data sheet", "share")
    def track_prediction_error(self, name: str, measure: str) -> float:
        """The mean over a set's runs, with the constants that ship. They were fitted to these."""
        times = [
            measurements.predicted(run, measurements.datasheet_profile(run)) for run in self.runs
        ]
        return round(measurements.mean_error(self.runs, times, measure), 4)


class PublishedFleet:
    version = "1"

    @measures("Error in what a host tier adds to a fleet's throughput", "share")
    def track_prediction_error(self) -> float:
        """Against llm-d's published gain, which no fit has seen."""
        return round(abs(llm_d.offloading_gain() / _PUBLISHED_OFFLOADING_GAIN - 1), 4)
