"""Figures and the offline HTML page."""
