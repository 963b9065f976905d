"""Predict traits from genotypes.

Names are imported on first use, so that ``import traitcast`` and ``--help`` stay instant.
"""

from importlib import import_module
from typing import Any

_EXPORT_MODULES = {
    "Genotypes": "data.genotypes",
    "GWASStudy": "data.gwas_study",
    "LDReference": "data.ld_reference",
    "InputError": "errors",
    "read_genotypes": "io.genotypes.reader",
    "read_ld": "io.ld.reader",
    "load": "io.model_file",
    "save": "io.model_file",
    "read_sumstats": "io.sumstats.sumstats_file",
    "Auto": "models.estimators",
    "BSLMM": "models.estimators",
    "BVSR": "models.estimators",
    "BayesR": "models.estimators",
    "Clump": "models.estimators",
    "DPR": "models.estimators",
    "ElasticNet": "models.estimators",
    "Ensemble": "models.estimators",
    "GLN": "models.estimators",
    "InSampleDPR": "models.estimators",
    "LMM": "models.estimators",
    "MultiBLUP": "models.estimators",
    "PRSCS": "models.estimators",
    "RJMCMCStandIn": "models.estimators",
    "VariationalDPR": "models.estimators",
    "XGBoost": "models.estimators",
    "impute_trait": "models.imputation",
    "use_memory": "runtime.context",
    "use_scheduler": "runtime.scheduler",
    "simulate_biobank": "simulation.biobank",
    "measure_ld": "ld_statistics.reference_builder",
    "simulate_genotypes": "simulation.population",
    "Filters": "quality_control.filters",
    "simulate_trait": "simulation.traits",
    "adjust": "workflows.adjust",
    "compare": "workflows.compare",
    "demo": "workflows.demo",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "fit": "workflows.fit",
    "gwas": "workflows.gwas",
    "impute": "workflows.impute",
    "ld": "workflows.ld",
    "pca": "workflows.pca",
    "predict": "workflows.predict",
    "prscs": "workflows.prscs",
    "qc": "workflows.qc",
    "simulate": "workflows.simulate",
    "study": "workflows.study",
    "sumstats": "workflows.sumstats",
    "twas_test": "workflows.twas_test",
    "twas_train": "workflows.twas_train",
}

__all__ = sorted(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in _EXPORT_MODULES:
        return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
