"""Prints pip constraints that pin each requirement of a CPU install to its lower bound."""

import re
import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
on_cpu = [extras[name] for name in extras if not name.startswith(("cuda", "cudf", "dev"))]
for requirement in chain(project["dependencies"], *on_cpu):
    if bound := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
