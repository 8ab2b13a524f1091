"""Marks single rows of a test's table for `ci/weekly cases`. Where tables are stacked, one weekly row is enough."""

import pytest


def weekly(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.weekly, id=id)


def first_always(first, *others):
    """The values of a table with one column, of which ci/test runs only the first."""
    return [first, *map(weekly, others)]
