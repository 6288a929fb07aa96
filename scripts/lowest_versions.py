"""Print `name==version` for the lower bound of each library that a user can install with snuglm.

An installer told to prefer low versions passes over a bound that another library rules out; a pin fails.
"""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [group for name, group in project["optional-dependencies"].items() if name not in ("all", "dev")]
for group in (project["dependencies"], *extras):
    for requirement in group:
        print(re.split("[,;]", requirement)[0].replace(">=", "=="))
