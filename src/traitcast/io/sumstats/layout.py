"""Column roles of a GWAS result file, from its dialect and the user's options."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import polars as pl

from traitcast.errors import InputError, check_choice, format_examples
from traitcast.io.sumstats.dialects import (
    DIALECTS,
    SUMSTATS_HEADINGS,
    SumstatsDialect,
    detect_dialect,
)
from traitcast.io.tables.delimited_text import TextTable
from traitcast.io.tables.headings import HeadingPatterns, assign_column_roles, normalize_heading
from traitcast.io.tables.layout_detection import detect_table_layout
from traitcast.io.tables.variant_columns import has_variant_key_roles

logger = logging.getLogger(__name__)

MAX_SAMPLE_SIZE = 1e10


class SumstatsOptions(TypedDict, total=False):
    """What a file of summary statistics does not say about itself.

    Parameters
    ----------
    format
        The program that wrote the summary statistics, if the header does not show it: for example
        mungesumstats, saige or metal.
    effect_allele
        The heading of the column whose allele the effects are for.
    columns
        Headings that are not recognised, as ROLE=HEADING with commas between: for example
        beta=Effect_EUR,standard_error=SE_EUR.
    n_gwas
        The size of the GWAS, in place of any in the file. For a binary trait, the effective size.
        For several GWAS, each size option takes a value or NA for each, with commas between.
    n_cases
        The number of cases in the GWAS, with --n-controls, in place of any in the file.
    n_controls
        The number of controls in the GWAS.
    chain
        A UCSC chain file that lifts the GWAS positions to the genome build of the other inputs.
    bim
        The .bim that gives the alleles of a PLINK .qassoc. By default, the one beside it.
    """

    format: str | None
    effect_allele: str | None
    columns: str | None
    n_gwas: float | str | None
    n_cases: int | str | None
    n_controls: int | str | None
    chain: str | Path | None
    bim: str | Path | None


def get_sample_size_overrides(options: SumstatsOptions) -> dict[str, float]:
    """Return the validated sample sizes in ``options``, by role."""
    provided = {
        "n": options.get("n_gwas"),
        "n_cases": options.get("n_cases"),
        "n_controls": options.get("n_controls"),
    }
    sizes = {role: _parse_sample_size(size) for role, size in provided.items() if size is not None}
    if list(sizes) not in ([], ["n"], ["n_cases", "n_controls"]):
        raise InputError("Give either `n_gwas`, or both `n_cases` and `n_controls`.")
    if invalid_sizes := [size for size in sizes.values() if not 1 <= size < MAX_SAMPLE_SIZE]:
        raise InputError(
            f"The size of a GWAS must be a positive number of samples, not {invalid_sizes[0]}."
        )
    return sizes


def _parse_sample_size(size: float | str) -> float:
    try:
        return float(size) if isinstance(size, str) else size
    except ValueError:
        raise InputError(f"The size of a GWAS must be one number, not {size!r}.") from None


@dataclass(frozen=True)
class SumstatsLayout:
    """A file's dialect and its columns' roles. ``header`` includes the fields of packed cells."""

    table: TextTable
    dialect: SumstatsDialect
    header: list[str]
    roles: dict[str, list[int]]
    overridden_roles: frozenset[str]  # the roles that the user assigned

    def get_heading(self, role: str) -> str:
        return self.header[self.roles[role][0]]

    def parse_case_control_counts(self) -> dict[str, float]:
        """Return the case and control counts declared in the header or preamble."""
        text = "\n".join([*self.table.preamble, *self.header])
        matches = {
            role: re.search(pattern, text) for role, pattern in self.dialect.count_patterns.items()
        }
        return {role: float(match[1]) for role, match in matches.items() if match and int(match[1])}

    def unpack_fields(self, block: pl.DataFrame) -> pl.DataFrame:
        """Add a column for each field of the dialect's packed cells."""
        normalized_header = [normalize_heading(heading) for heading in self.header]
        if self.dialect.packed_columns:
            fields = [
                column
                for heading, pattern in self.dialect.packed_columns.items()
                for column in block[str(normalized_header.index(heading))]
                .str.extract_groups(pattern)
                .struct.unnest()
            ]
            return block.with_columns(
                column.alias(str(index))
                for index, column in enumerate(fields, len(self.table.first_row))
            )
        if self.dialect.format_column is None:
            return block
        source_index = normalized_header.index(self.dialect.format_column[0])
        keys = block[str(source_index)]
        field_orders = [(pl.lit(keys == key), key.split(":")) for key in keys.unique().drop_nulls()]
        block = block.with_columns(fields=pl.col(str(source_index + 1)).str.split(":"))
        columns = {}
        for column, name in enumerate(self.dialect.unpacked_headings, len(self.table.first_row)):
            values = [
                pl.when(rows).then(pl.col("fields").list.get(order.index(name), null_on_oob=True))
                for rows, order in field_orders
                if name in order
            ]
            columns[str(column)] = pl.coalesce(*values, pl.lit(None, pl.String))
        return block.with_columns(**columns)


def detect_sumstats_layout(path: Path, options: SumstatsOptions) -> SumstatsLayout:
    """Detect the layout; raise InputError if the effects' sign or scale is undetermined."""
    table = detect_table_layout(
        path, lambda row: len(assign_column_roles(row, SUMSTATS_HEADINGS)) >= 3
    )
    dialect = _resolve_dialect(table, options.get("format"))
    header = table.first_row + dialect.unpacked_headings
    if dialect.format_column and normalize_heading(table.first_row[-2]) != dialect.format_column[0]:
        raise InputError(f"{path} must hold one study. Choose one with bcftools view --samples.")
    overrides = _parse_column_overrides(options, header, path)
    headings = _select_analysis(dialect, table, overrides) if dialect.analyses else dialect.headings
    roles = assign_column_roles(header, {**SUMSTATS_HEADINGS, **headings})
    order = dialect.column_order.split()[: len(header)]
    roles = {role: [index] for index, role in enumerate(order)} or roles
    # At a multiallelic site, PLINK 2 estimates A1 against OMITTED, which need not be REF.
    has_omitted = dialect is DIALECTS["plink2"] and "omitted" in map(normalize_heading, header)
    if has_omitted and "effect_allele" not in overrides:
        roles = {role: roles[role] for role in roles.keys() - {"ref", "alt"}}
    if (
        "effect_allele" in overrides
        and overrides["effect_allele"] == roles.get("other_allele", [])[:1]
    ):
        roles["other_allele"] = roles.get("effect_allele", [])
    # other effect columns may be from another analysis
    if {"beta", "odds_ratio"} & overrides.keys():
        roles = {role: roles[role] for role in roles.keys() - {"beta", "odds_ratio", "z"}}
    overridden_indices = {i for columns in overrides.values() for i in columns} - {
        *roles.get("ref", []),
        *roles.get("alt", []),
    }
    roles = {
        role: [i for i in columns if i not in overridden_indices] for role, columns in roles.items()
    }
    # Only IDs and N are coalesced from several columns; two P columns are different tests.
    roles = {
        r: indices if r in ("variant_id", "n") else indices[:1]
        for r, indices in roles.items()
        if indices
    }
    layout = SumstatsLayout(table, dialect, header, roles | overrides, frozenset(overrides))
    _check_required_columns(layout)
    return layout


def resolve_effect_alleles(layout: SumstatsLayout, options: SumstatsOptions) -> pl.DataFrame | None:
    """Log the effect allele's source; return a .bim's alleles if the file has none."""
    path = layout.table.path
    message_prefix = f"Reading {path} as {layout.dialect.title}; the effect allele is"
    for role in ("effect_allele", "alt"):
        if role in layout.roles:
            logger.info(f"{message_prefix} {layout.get_heading(role)}.")
            if layout.dialect.warning and not (
                options.get("format") or options.get("effect_allele")
            ):
                logger.warning(layout.dialect.warning)
            return None
    default_bim = path.with_name(path.name.removesuffix(".gz")).with_suffix(".bim")
    bim = Path(options.get("bim") or default_bim)
    if not options.get("bim") and not (
        layout.dialect is DIALECTS["plink1-qassoc"] and bim.exists()
    ):
        raise InputError(
            f"{path} has no column of effect alleles among {format_examples(layout.header, 30)}. "
            "Name it with `effect_allele` HEADING or, for PLINK 1 output, give the run's `bim`."
        )
    from traitcast.io.genotypes.plink1 import (
        read_bim,
        read_plink1,  # no other dialect needs the kernels
    )

    bed = bim.with_suffix(".bed")
    if (
        not options.get("bim")
        and bed.exists()
        and read_plink1(bed)[:, :10_000].moments.mean.max() > 1
    ):
        raise InputError(
            f"{path} has no alleles, and {bim} does not always list the minor allele first, which "
            "is the one that PLINK 1 counts. If the run had --keep-allele-order, pass it as `bim`. "
            "If not, pass the file that --make-just-bim writes with the same samples."
        )
    logger.warning(
        f"{message_prefix} allele 1 of {bim}. PLINK 1 counts the minor allele, so this holds only "
        "if the run wrote that file or had --keep-allele-order."
    )
    alleles = read_bim(bim).select("variant_id", "effect_allele", "other_allele")
    return alleles.unique("variant_id", keep="none")


def _resolve_dialect(table: TextTable, name: str | None) -> SumstatsDialect:
    if name is None:
        return detect_dialect(table.first_row, table.path.name)
    choices = [key for key, dialect in DIALECTS.items() if not dialect.ambiguity_reason]
    check_choice("format", name, choices, ignore_case=True)
    dialect = DIALECTS[name.lower()]
    for heading in dialect.format_column[:1] if dialect.format_column else dialect.packed_columns:
        if heading not in map(normalize_heading, table.first_row):
            raise InputError(
                f"{table.path} has no column {heading!r}, so it is not {dialect.title}."
            )
    return dialect


def _select_analysis(
    dialect: SumstatsDialect, table: TextTable, overrides: dict[str, list[int]]
) -> HeadingPatterns:
    """Return the headings of the analysis whose beta is in ``overrides``, or of the only one."""
    beta_patterns = {
        name: dialect.headings["beta"].format(analysis=name) for name in dialect.analyses.split()
    }
    beta_columns = assign_column_roles(table.first_row, beta_patterns)
    selected = next(
        (
            name
            for name, columns in beta_columns.items()
            if overrides.get("beta", columns) == columns
        ),
        None,
    )
    if selected is None:
        return {}
    if len(beta_columns) > 1 and "beta" not in overrides:
        names = [table.first_row[columns[0]] for columns in beta_columns.values()]
        raise InputError(
            f"{table.path} holds {len(names)} analyses: {', '.join(names)}. Select one, as with "
            f"`columns` beta={names[0]}."
        )
    return {role: pattern.format(analysis=selected) for role, pattern in dialect.headings.items()}


def _parse_column_overrides(
    options: SumstatsOptions, header: list[str], path: Path
) -> dict[str, list[int]]:
    pairs = [pair.partition("=")[::2] for pair in (options.get("columns") or "").split(",") if pair]
    if allele := options.get("effect_allele"):
        pairs.append(("effect_allele", allele))
    overrides = {}
    for role, heading in ((role.strip(), heading.strip()) for role, heading in pairs):
        if role not in SUMSTATS_HEADINGS:
            raise InputError(
                f"`columns` takes ROLE=HEADING, and {role!r} is not one of the roles: "
                f"{', '.join(SUMSTATS_HEADINGS)}."
            )
        matching_headings = [
            name for name in header if normalize_heading(name) == normalize_heading(heading)
        ]
        if not matching_headings:
            raise InputError(
                f"{path} has no column {heading!r}. It has {format_examples(header, 30)}."
            )
        overrides[role] = [
            header.index(heading if heading in matching_headings else matching_headings[0])
        ]
    return overrides


def _check_required_columns(layout: SumstatsLayout) -> None:
    path = layout.table.path
    roles = layout.roles.keys()
    if layout.dialect.ambiguity_reason and "effect_allele" not in layout.overridden_roles:
        first = layout.get_heading("effect_allele")
        second = layout.get_heading("other_allele")
        raise InputError(
            f"{path} does not say which allele its effects are for: "
            f"{layout.dialect.ambiguity_reason}. Pass `effect_allele` {first} or `effect_allele` "
            f"{second}."
        )
    precision = {"z", "standard_error", "p_value", "neg_log_10_p_value", "ci_upper"}
    requirements = {
        "variant IDs or positions": (has_variant_key_roles(layout.roles), "variant_id"),
        "signed effects (beta, odds_ratio or z)": (roles & {"beta", "odds_ratio", "z"}, "beta"),
        "standard errors, z or p": (roles & precision, "standard_error"),
    }
    for description, (is_met, role) in requirements.items():
        if not is_met:
            raise InputError(
                f"{path} has no column of {description} among "
                f"{format_examples(layout.header, 30)}. Name it with `columns` {role}=HEADING."
            )
