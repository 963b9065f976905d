import re
from inspect import signature

import pytest
from simulated_gwas import get_simulated_gwas

import traitcast as tc
from traitcast.cli import main
from traitcast.io.genotypes.plink1 import write_plink1


@pytest.mark.parametrize("command", ["fit", "compare", "predict"])
def test_help_lists_each_option_once_by_subject(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    names = signature(getattr(tc, command)).parameters.keys() - {"options", "filters"}

    assert main([command, "--help"]) == 0

    text = capsys.readouterr().out
    described_options = re.findall(r"^. [ *]*--([\w-]+).*?  +\w", text, re.MULTILINE)
    assert len(described_options) == len(set(described_options))
    assert {name.replace("_", "-") for name in names} <= set(described_options)
    assert re.search(r"Resources.*\n. --threads", text)


@pytest.fixture
def inputs(tmp_path):
    data = get_simulated_gwas()
    write_plink1(data.test[:100, :50], tmp_path / "cohort")
    table = data.test.samples.select("IID").with_columns(y=data.true_genetic_values)
    table[:100].write_csv(tmp_path / "y.tsv", separator="\t")
    return {
        "genotypes": tmp_path / "cohort",
        "phenotypes": tmp_path / "y.tsv",
        "out": tmp_path / "o",
    }


def test_fit_warns_about_options_that_its_method_ignores(inputs, capsys):
    arguments = [f"--{name}={path}" for name, path in inputs.items()]

    assert main(["fit", *arguments, "--method=lmm", "--chains=3", "--draws=4", "--no-report"]) == 0

    warnings = re.findall(r"Warning: (.* ignores .*)", capsys.readouterr().err)
    assert warnings == ["The method lmm ignores --chains."]


def test_compare_warns_only_if_no_method_uses_an_option(inputs, caplog):
    tc.compare(**inputs, methods="lmm,dpr-vb", chains=2, iterations=50, splits=2, report=False)

    warnings = [message for message in caplog.messages if "ignore" in message]
    assert warnings == ["The methods lmm, dpr-vb ignore `chains`."]
