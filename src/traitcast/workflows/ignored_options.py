"""Warnings about options that the chosen methods do not use."""

import logging
from collections.abc import Mapping, Sequence

from traitcast.models.registry import make_method

logger = logging.getLogger(__name__)

_OPTION_BY_SETTING = {
    "n_chains": "chains",
    "n_iterations": "iterations",
    "n_draws": "draws",
    "enrichment": "annotations",
}


def warn_about_ignored_settings(methods: Sequence[str], settings: Mapping[str, object]) -> None:
    """Warn about each of ``settings`` that is set, although none of ``methods`` has it."""
    supported = {name for method in methods for name in make_method(method).get_settings()}
    for name, option in _OPTION_BY_SETTING.items():
        # A method with no `n_draws` stores no draws, which is what 0 requests.
        if settings.get(name) and name not in supported:
            warn_about_ignored_option(methods, option)


def warn_about_ignored_option(methods: Sequence[str], option: str, condition: str = "") -> None:
    names = ", ".join(methods)
    subject = f"The method {names} ignores" if len(methods) == 1 else f"The methods {names} ignore"
    logger.warning(" ".join(filter(None, [subject, f"`{option}`", condition])) + ".")
