import numpy as np

from traitcast.linalg.nystrom import NystromPreconditioner


def test_preconditioner_flattens_the_leading_eigenvalues():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(200, 200)))[0]
    matrix = basis * (1 + 1000 / np.arange(1, 201) ** 2) @ basis.T
    preconditioner = NystromPreconditioner(lambda rows: rows @ matrix, 200, 60, rng)
    scaling = preconditioner.multiply(np.eye(200))
    assert np.linalg.cond(scaling @ matrix @ scaling) < 4 < 900 < np.linalg.cond(matrix)
