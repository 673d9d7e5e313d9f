"""Consumers of the tables: visualization, the HTML report and export formats."""
