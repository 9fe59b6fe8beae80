"""Which stored run a figure comes from, what that run covers, and a link to its graph."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from urllib.parse import quote, urlencode

from asvtools.cells import Benchmark
from asvtools.site.blocks import Block, Group, Source
from asvtools.site.runs import Run

_MOST_CURVES = 6


@dataclass(frozen=True)
class Evidence:
    runs: Sequence[Run]
    benchmarks: Mapping[str, Benchmark]
    revisions: Mapping[str, int]  # by commit. Commits of one second have the same date.
    environment_settings: Sequence[str] = ()  # those by which the site tells runs apart

    def _having(self, benchmark: str, wanted: Mapping[str, Hashable]) -> list[Run]:
        """Oldest first. Of one commit's runs, one with a NumPy pin comes last."""
        return sorted(
            (run for run in self.runs if _covered(run, benchmark, wanted)),
            key=lambda run: (
                self.revisions[run.commit],
                bool(run.settings.get("numpy")),
                run.started_at.get(benchmark) or 0,
            ),
        )

    def fullest(self, benchmark: str, **wanted: Hashable) -> Run | None:
        """The newest of the runs with the most of its study. A shorter one never replaces it."""
        study = benchmark.rpartition(".")[0]
        names = [name for name in self.benchmarks if name.rpartition(".")[0] == study]
        return max(
            reversed(self._having(benchmark, wanted)),
            key=lambda run: (
                _covered(run, benchmark, wanted),
                sum(_covered(run, name, wanted) for name in names),
            ),
            default=None,
        )

    def values_of(self, benchmark: str, name: str) -> list[Hashable]:
        """Those that some run has measured."""
        runs = reversed(self._having(benchmark, {}))
        return list(dict.fromkeys(each for run in runs for each in run.by(benchmark, name)))

    def study_title(self, benchmark: str) -> str:
        return self.benchmarks[benchmark].get("pretty_name", benchmark).partition(": ")[0]

    def present(
        self,
        benchmark: str,
        build: Callable[[Run], Sequence[Block]],
        x_axis: str = "",
        **wanted: Hashable,
    ) -> list[Block]:
        """The fullest run's figures, and below them a newer run that covers less."""
        if not (fullest := self.fullest(benchmark, **wanted)):
            return []

        def with_source(run: Run) -> list[Block]:
            entry = self.benchmarks[benchmark]
            axes = zip(entry["param_names"], entry["params"], strict=True)
            total = prod(len(axis) for name, axis in axes if name not in wanted)
            covered = _covered(run, benchmark, wanted)
            text = f"This is {run.label}: {run.settings.get('cpu')}, {run.software}."
            if total > 1:
                text += f" It covers {covered:,} of {total:,} combinations of parameters."
            return [*build(run), Source(text, self.link(run, benchmark, x_axis, **wanted))]

        blocks, newest = with_source(fullest), self._having(benchmark, wanted)[-1]
        if self.revisions[newest.commit] > self.revisions[fullest.commit]:
            blocks.append(Group(with_source(newest), f"A newer, shorter run: {newest.label}"))
        return blocks

    def link(self, run: Run, benchmark: str, x_axis: str = "", **wanted: Hashable) -> str:
        """A few curves of one environment, each of which has points."""
        values = run.matching(benchmark, **wanted)
        if not values:
            return ""
        # Against a parameter, asv draws only an environment's last commit.
        history = [each for each in self._having(benchmark, {}) if each.place == run.place]
        x_axis = x_axis if history[-1] is run else ""
        free = [name for name in values[0].params if name != x_axis]
        varied = next(
            (name for name in free if len({each.params[name] for each in values}) > 1), ""
        )
        fixed = {name: values[0].params[name] for name in free if name != varied}
        curves = [each for each in values if each.has(fixed)]
        query = [(name, run.settings.get(name, "[none]")) for name in self.environment_settings]
        for name in free:
            choices = list(dict.fromkeys(each.as_stored[name] for each in curves))
            query += [(f"p-{name}", each) for each in choices[:_MOST_CURVES]]
        query += [("x-axis", x_axis)] if x_axis else []
        return f"index.html#{quote(benchmark)}?{urlencode(query, quote_via=quote)}"

    def usual_link(self, benchmark: str) -> str:
        """Across commits, in the environment that has measured the most of them."""
        runs = [run for run in self._having(benchmark, {}) if run.matching(benchmark)]
        places = [run.place for run in runs]
        run = max(reversed(runs), key=lambda run: places.count(run.place), default=None)
        return self.link(run, benchmark) if run else ""


def _covered(run: Run, benchmark: str, wanted: Mapping[str, Hashable]) -> int:
    """A failure counts, so that an older run does not cover it up."""
    return sum(each.has(wanted) for each in run.values.get(benchmark, []))
