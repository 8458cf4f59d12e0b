import os
import shutil

import pytest


@pytest.fixture(scope="session")
def program():
    """Finds a program, or skips the test. CI installs them all, so there it fails instead."""

    def find(name):
        if not (found := shutil.which(name) or shutil.which(name, path="/usr/sbin")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return found

    return find
