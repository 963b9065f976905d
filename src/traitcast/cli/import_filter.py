"""Keep XGBoost from importing scikit-learn, which takes longer than a small fit's trees.

XGBoost needs it only for its own estimator classes, which no command uses.
"""

import traceback


class XGBoostImportFilter:
    """A `sys.meta_path` finder that hides scikit-learn from XGBoost, and from nothing else."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "sklearn" and any(
            frame.f_globals.get("__package__") == "xgboost"
            for frame, _ in traceback.walk_stack(None)
        ):
            raise ModuleNotFoundError("scikit-learn is hidden from XGBoost.", name=name)
