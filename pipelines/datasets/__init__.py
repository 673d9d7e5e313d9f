"""Labelled segmentation datasets. `factory.open_dataset` detects the format and opens one."""
