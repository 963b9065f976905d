"""Split a long list of options in --help into one panel for each subject."""

import re
from typing import TYPE_CHECKING

from cyclopts.help import DefaultFormatter, HelpEntry, HelpPanel, InlineText

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions

# In the order shown. An option that is not listed goes in a last panel.
_OPTIONS_BY_SUBJECT = {
    "Input and output": "model models covariance genotypes phenotypes expression genes gtf trait "
    "out report",
    "Method": "method methods linear joint annotations preset components grid phi p-value "
    "heritability batch-size min-r2 max-variants alpha learners curve fair "
    "tree-variants gln-preset",
    "Expression": "scale factors factor-method gene-types window",
    "Traits and covariates": "covariates categorical pcs trait-type case prevalence weights "
    "quantile-normalise",
    "Records and breeding": "fixed random environment pedigree breeding-values index crosses "
    "morgans",
    "Splits": "splits folds split-by forward relatedness",
    "GWAS and LD": "sumstats ld populations unlabeled format effect-allele columns n-gwas n-cases "
    "n-controls bim",
    "Percentiles and uncertainty": "reference adjust-ancestry uncertainty",
    "Reading and matching": "keep extract missing chain min-overlap haploid-copies ploidy "
    "orientation",
    "MCMC and seed": "chains iterations draws seed",
    "Resources": "threads device memory scheduler",
}
_MAX_UNGROUPED_OPTIONS = 20


class SubjectFormatter(DefaultFormatter):
    def __call__(self, console: "Console", options: "ConsoleOptions", panel: HelpPanel) -> None:
        panel = panel.copy(entries=list(map(_format_entry, panel.entries)))
        for subject_panel in _split_by_subject(panel):
            super().__call__(console, options, subject_panel)


def _format_entry(entry: HelpEntry) -> HelpEntry:
    """Remove a docstring's line breaks, and shorten a type such as STR|PATH|STR|PATH...."""
    if isinstance(entry.description, InlineText):
        text = " ".join(str(entry.description.primary_renderable).split())
        entry = entry.copy(description=InlineText.from_format(text, "plaintext"))
    if not entry.metavar:
        return entry
    metavar = entry.metavar.replace("STR|PATH", "PATH")
    return entry.copy(metavar=re.sub(r"^(\w+)\|\1\.\.\.$", r"\1,...", metavar))


def _split_by_subject(panel: HelpPanel) -> list[HelpPanel]:
    if panel.format != "parameter" or len(panel.entries) <= _MAX_UNGROUPED_OPTIONS:
        return [panel]
    entries = {entry.names[0].removeprefix("--"): entry for entry in panel.entries}
    panels = [
        panel.copy(
            title=subject, entries=[entries.pop(name) for name in names.split() if name in entries]
        )
        for subject, names in _OPTIONS_BY_SUBJECT.items()
    ]
    panels.append(panel.copy(title="Other options", entries=list(entries.values())))
    return [each for each in panels if each.entries]
