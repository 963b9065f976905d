"""Choose a slope, a spline or levels for each numeric fixed term, by lack-of-fit F tests."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr
from scipy.special import fdtrc

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.model_terms import ModelTerm, TermEncoding
from traitcast.models.implicit_covariates import LACK_OF_FIT_ALPHA, MAX_LEVEL_COUNT

_MIN_RESIDUAL_DEGREES_OF_FREEDOM = 20
_MIN_SPLINE_VALUE_COUNT = 20


def select_encodings(
    terms: list[ModelTerm], response: Floats, individuals: Integers, is_used: Mask
) -> list[ModelTerm]:
    """Give each numeric term the simplest encoding that fits ``response``, given the others.

    ``response`` and ``individuals`` cover every record of the table.
    """
    terms = list(terms)
    for index, term in enumerate(terms):
        if not term.is_numeric:
            continue
        value_count = len(np.unique(term.values[is_used]))
        if term.encoding == "levels" and value_count <= MAX_LEVEL_COUNT:
            continue
        candidates: list[TermEncoding] = ["slope"]
        candidates += ["spline"] * (value_count >= _MIN_SPLINE_VALUE_COUNT)
        candidates += ["levels"] * (term.encoding == "levels")
        # One record of each pair, or an individual's effect would pass for that of its level.
        pairs = np.column_stack([individuals, term.values])[is_used]
        is_tested = np.zeros(len(is_used), bool)
        is_tested[np.flatnonzero(is_used)[np.unique(pairs, axis=0, return_index=True)[1]]] = True
        others = [other.build_design(is_tested) for other in terms if other is not term]
        fits = [
            _fit_least_squares(
                [*others, replace(term, encoding=encoding).build_design(is_tested)],
                response[is_tested],
            )
            for encoding in candidates
        ]
        if fits[-1][1] < _MIN_RESIDUAL_DEGREES_OF_FREEDOM:
            continue
        for encoding, fit in zip(candidates, fits, strict=True):
            if not any(_has_lack_of_fit(fit, larger) for larger in fits):
                terms[index] = replace(term, encoding=encoding)
                break
    return terms


def _fit_least_squares(blocks: list[sparse.csr_array], response: Floats) -> tuple[float, int]:
    """Return the residual sum of squares, and a lower bound on its degrees of freedom."""
    design = sparse.hstack([np.ones((len(response), 1)), *blocks], format="csr")
    norms = np.sqrt((design * design).sum(axis=0))
    design = design @ sparse.diags_array(1 / np.where(norms > 0, norms, 1))
    residual_norm = lsqr(design, response - response.mean(), atol=1e-8, btol=1e-8)[3]
    # Indicators and B-splines sum to the intercept.
    rank = 1 + sum(max(block.shape[1] - 1, 1) for block in blocks)
    return float(residual_norm) ** 2, len(response) - rank


def _has_lack_of_fit(reduced: tuple[float, int], full: tuple[float, int]) -> bool:
    (reduced_squares, reduced_degrees), (full_squares, full_degrees) = reduced, full
    added_degrees = reduced_degrees - full_degrees
    if min(added_degrees, full_degrees) <= 0 or reduced_squares <= full_squares:
        return False
    statistic = (reduced_squares / max(full_squares, 1e-300) - 1) * full_degrees / added_degrees
    return bool(fdtrc(added_degrees, full_degrees, statistic) < LACK_OF_FIT_ALPHA)
