"""The findings page: the answer in words, and then the figures behind it."""

from pathlib import Path

from asv.benchmarks import Benchmarks
from asv.config import Config
from asv.repo import get_repo

from asvtools.site import grids, lengths, load, others, traces
from asvtools.site.blocks import Answer
from asvtools.site.evidence import Evidence
from asvtools.site.runs import load_runs
from kvcache.report import html


def stored_evidence(config: Config) -> Evidence:
    benchmarks = Benchmarks.load(config)
    runs = load_runs(config, benchmarks)
    revisions = get_repo(config).get_revisions({run.commit for run in runs})
    return Evidence([run for run in runs if run.commit in revisions], benchmarks, revisions)


def answers(evidence: Evidence) -> list[Answer]:
    found = [lengths.toy_answer(evidence), *lengths.model_answers(evidence), load.answer(evidence)]
    return [each for each in found if each]


def findings_page(evidence: Evidence) -> bytes:
    sections = [
        *lengths.sections(evidence),
        *load.sections(evidence),
        traces.section(evidence),
        *grids.sections(evidence),
        *others.sections(evidence),
    ]
    return html.fill(
        Path(__file__).with_name("findings.html"),
        answers=answers(evidence),
        sections=[each for each in sections if each.blocks],
    )
