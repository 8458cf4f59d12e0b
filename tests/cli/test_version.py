import re
import tomllib

from scenario import ROOT


def test_the_command_and_the_changelog_give_the_packages_version(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert cli("--version").stdout.strip() == f"meterbook {version}"
    assert re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1] == version
