"""Provides Plotly's script, changed so that it starts only the chart types that the page uses."""

import json
import re
from importlib.resources import files

_CHART_TYPES = ["bar", "heatmap"]  # Lines and markers are part of its core.
# The bundle ends by running some fifty modules, with maps and WebGL, and registering each.
_REGISTERING = re.compile(r"([\w$]+)\.register\(\[((?:[\w$]+\(\),){30,}[\w$]+\(\))\]\)")
_MAX_NAME_LENGTH = 20
# This JavaScript replaces that call. It stops once the wanted chart types have been registered.
_ONLY_WHAT_IS_WANTED = """((plotly, modules, wanted) => {
  for (const run of modules) if (wanted.size) { plotly.register(run()); wanted.delete(run().name); }
})"""


def plotly_js() -> str:
    """Return the script. If a Plotly release registers its modules differently, it is unchanged."""
    script = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    # Search only the end of this large script. The match starts at a short, minified name.
    start = max(script.rfind(".register([") - _MAX_NAME_LENGTH, 0)
    if (found := _REGISTERING.search(script, start)) is None:
        return script
    arguments = f"{found[1]}, [{found[2].replace('()', '')}], new Set({json.dumps(_CHART_TYPES)})"
    return f"{script[: found.start()]};{_ONLY_WHAT_IS_WANTED}({arguments}){script[found.end() :]}"
