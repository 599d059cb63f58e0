"""Labelled images, from the forms in which people have them.

A layout's only job is to give one table of path, label, split and group (`dataset.py`). Checks, related images and
the hold-out are functions of that table.
"""
