"""Prints the requirements of one extra, or of `base`, one to a line."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
groups = {"base": project["dependencies"], **project["optional-dependencies"]}
if sys.argv[1] not in groups:
    sys.exit(f"There is no extra named {sys.argv[1]}. Choose from: {', '.join(groups)}.")
print("\n".join(groups[sys.argv[1]]))
