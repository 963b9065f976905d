"""Resolve lazy imports and inherited docstrings, which mkdocstrings cannot read statically."""

import re
from collections.abc import Callable
from inspect import signature

import griffe

import traitcast

SECTIONS = {
    "workflows": "Workflows",
    "models": "Methods",
    "io": "Reading and writing",
    "": "Data and settings",
}
SHARED = ["estimators.Estimator", "estimators.GWASEstimator", "base.Method", "samplers.Sampler"]
JOINT_ENTRY = re.compile(r"^(\w+(?:, \w+)+)((?: :.*)?(?:\n    .*)+)\n?", re.MULTILINE)


def on_page_markdown(markdown: str, **_: object) -> str:
    sections = {title: [f"## {title}"] for title in SECTIONS.values()}
    sections["Methods"] += [f"::: traitcast.models.{name}" for name in SHARED]
    for name, module in sorted(traitcast._EXPORT_MODULES.items()):
        title = SECTIONS.get(module.partition(".")[0], SECTIONS[""])
        sections[title].append(f"::: traitcast.{module}.{name}")
    listing = "\n\n".join(line for lines in sections.values() for line in lines)
    return markdown.replace("<!-- public names -->", listing)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Split an entry such as ``a, b : float``, or b would be shown with the default of a."""
        if obj.docstring:
            obj.docstring.value = JOINT_ENTRY.sub(
                lambda entry: "".join(f"{name}{entry[2]}\n" for name in entry[1].split(", ")),
                obj.docstring.value,
            )

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        """Describe each estimator by its method, as ``Estimator.__init_subclass__`` does."""
        for estimator in pkg["models.estimators"].classes.values():
            if not estimator.is_alias and estimator.docstring is None:
                estimator.docstring = estimator.resolved_bases[-1].docstring
        for name, module in traitcast._EXPORT_MODULES.items():
            if module.startswith("workflows."):
                describe_shared_options(pkg[f"{module}.{name}"], getattr(traitcast, name))


def describe_shared_options(documented: griffe.Object, command: Callable[..., object]) -> None:
    """Add the parameters whose help is in their type, and so not in the docstring."""
    entries = "".join(
        f"\n{name}\n    {metadata.help}"
        for name, parameter in signature(command).parameters.items()
        for metadata in getattr(parameter.annotation, "__metadata__", ())
        if metadata.help
    )
    if documented.docstring:
        documented.docstring.value = re.sub(
            r"(?s)Parameters\n-+.*?(?=\n\n|$)",
            lambda section: section[0] + entries,
            documented.docstring.value,
        )
