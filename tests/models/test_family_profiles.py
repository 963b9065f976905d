import numpy as np

import traitcast as tc
from traitcast.models.family_profiles import build_family_profiles, infer_family_ids


def test_tested_families_are_recognized_without_fid_and_others_are_not():
    rng = np.random.default_rng(0)
    families = np.repeat(np.arange(6), 50)
    parents = rng.binomial(2, 0.5, (2, 6, 300))
    dosages = rng.binomial(1, parents[:, families] / 2).sum(axis=0).astype(float)
    genotypes = tc.Genotypes.from_array(dosages)
    variant_ids = genotypes.variants.with_row_index()["index"].cast(str)
    genotypes.variants = genotypes.variants.with_columns(variant_id=variant_ids)
    expected = np.array([f"cross{family}" for family in families])
    genotypes.samples = genotypes.samples.with_columns(FID=expected)
    is_training = np.arange(300) % 5 > 0
    tested = ["cross0", "cross1", "cross2", "cross3"]
    training = genotypes[is_training]
    panel_ids, profiles = build_family_profiles(
        training, np.ones(300, bool), training.samples["FID"], tested
    )
    swapped = rng.random(300) < 0.5
    target = tc.Genotypes.from_array(np.where(swapped, 2 - dosages, dosages)[~is_training])
    target.samples = target.samples.with_columns(FID="IID")

    actual = infer_family_ids(target, variant_ids, swapped, panel_ids, profiles)["FID"].to_numpy()

    is_tested = families[~is_training] < 4
    assert (actual == expected[~is_training])[is_tested].mean() > 0.9
    assert not np.isin(actual[~is_tested], tested).any()
