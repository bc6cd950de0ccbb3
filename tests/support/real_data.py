"""Golden tensors and others' datasets, which are not in the repository."""

import os
from pathlib import Path

import pytest


def real_data(path):
    folder = os.environ.get("DROPFORGE_TEST_DATA") or pytest.skip("DROPFORGE_TEST_DATA is not set")
    return Path(folder) / path
