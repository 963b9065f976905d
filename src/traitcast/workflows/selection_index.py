"""The selection index of `predict`: a weighted sum of several traits' breeding values."""

import math
from collections.abc import Sequence

from traitcast.errors import InputError, format_examples
from traitcast.workflows.scorers import Scorer

INDEX_COLUMN = "index"


def parse_index_weights(index: str | None, scorers: Sequence[Scorer]) -> dict[str, float]:
    """Return the weight of each trait in ``index``, which has the form a=1,b=-0.5."""
    if index is None:
        return {}
    names = [scorer.names[0] for scorer in scorers if scorer.model]
    if len(scorers) > 1 and any(INDEX_COLUMN in scorer.names for scorer in scorers):
        raise InputError(f"A score is called {INDEX_COLUMN!r}, as is the column of --index.")
    weights = {}
    for name, weight in map(_parse_term, index.split(",")):
        matches = [each for each in names if each.casefold() == name.casefold()]
        name = matches[0] if len(matches) == 1 else name
        if name not in names:
            raise InputError(
                f"--index names {name!r}, but --model has no fitted model of that trait. It has "
                f"{format_examples(names, 12) or 'only scoring files'}."
            )
        if name in weights or not math.isfinite(weight):
            raise InputError(f"--index must give {name!r} exactly one finite weight.")
        weights[name] = weight
    return weights


def _parse_term(term: str) -> tuple[str, float]:
    name, _, weight = term.rpartition("=")
    try:
        return name.strip(), float(weight)
    except ValueError:
        raise InputError(
            f"--index takes TRAIT=WEIGHT terms, such as yield=1,height=-0.5, not {term!r}."
        ) from None
