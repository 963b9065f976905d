import polars as pl

from traitcast.data.id_spelling import unify_letter_case


def test_ids_take_known_or_commonest_spelling_unless_ambiguous():
    ids = pl.Series(["mace", "MACE", "janz", "Janz", "Janz", None, "ab", "AB", "Ab"])
    actual = unify_letter_case(ids, pl.Series(["Mace", "ab", "AB"]), "plots.csv")
    assert actual.to_list() == ["Mace", "Mace", "Janz", "Janz", "Janz", None, "ab", "AB", "Ab"]
