"""Writes docs/api.md from the public docstrings: python docs/write_api.py"""

import inspect
import re
import textwrap
from pathlib import Path

import screenfit as sf

PAGE = Path(__file__).with_name("api.md")
GROUPS = {
    "Screening": "screen ScreenResult ScreenHits count_tables CountTables",
    "Pairs and markers": "screen_pairs PairHits markers MarkerHits",
    "One regression for each feature": "scan ScanResult scan_hits ScanHits",
    "Models": "ols OLSResult Coefficients Prediction FitStatus compare FTest logit LogitResult",
    "Both steps": "screen_and_fit ScreenFitResult Screener",
    "The paper's experiment": "simulate selection_metrics",
    "Warnings": "ScreenfitWarning",
}
OPENING = """\
<!-- write_api.py makes this page from the docstrings. Edit those. -->
# API

Everything is in the top-level package: `import screenfit as sf`. X has n rows and p columns, and y
has m responses. X can be an array, a sparse matrix, a data frame or a [store](large-data.md).

Inputs are never changed. Results are frozen and print as a short table. Their arrays live where X
does, but names, labels and frames are on the host. `log_pvalue` is a natural log, finite where
`pvalue` underflows. A pickle moves a result between processes; to store one, use `to_frame()`.

The argument `device` is `"cpu"`, `"cuda"`, `"cuda:N"` or `"auto"`, and `None` computes
[where X is](gpu.md#choosing-the-device). A result's `device` says where the work ran. `n_jobs=None`
uses every core. A `seed` gives the same draws on every device. If X is a
[`.bed` file](large-data.md#plink-files), the frames of its features also
have each SNP's position and alleles.
"""


def call(name, function):
    """The signature without its annotations. A table of numbers as a default is left out."""
    parameters = [
        one.replace(
            annotation=one.empty, default=... if type(one.default) is tuple else one.default
        )
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace("'", '"').replace("Ellipsis", "...")


def as_markdown(docstring):
    """A numpydoc docstring, with each entry of a section as an item of a list."""
    summary, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.MULTILINE)
    parts = [summary.strip()]
    for title, body in zip(sections[::2], map(str.strip, sections[1::2]), strict=True):
        if title == "Examples":
            body = f"```text\n{body}\n```"
        elif title not in ("Notes", "References"):
            entries = (entry.partition("\n") for entry in re.split(r"\n(?=\S)", body))
            body = "\n".join(as_item(head, text) for head, _, text in entries)
        parts += [f"**{title}**", body]
    return "\n\n".join(parts)


def as_item(head, text):
    name, _, kind = head.partition(" : ")
    words = " ".join(f"{kind}{'.' * bool(kind and text)} {text}".split())
    return f"- `{name}`" + f": {words}" * bool(words)


def members(kind):
    """The items for the methods and properties of a class that have docstrings of their own."""
    for owner in (one for one in kind.__mro__ if one.__module__.startswith("screenfit")):
        for name, member in vars(owner).items():
            if name[0] == "_" or name.startswith("set_") or isinstance(member, classmethod):
                continue
            is_own = hasattr(member, "__get__") and member is inspect.getattr_static(kind, name)
            if is_own and member.__doc__:
                head = call(name, member) if inspect.isfunction(member) else name
                first, *rest = as_markdown(inspect.cleandoc(member.__doc__)).split("\n\n")
                yield "\n\n".join([as_item(head, first), *(textwrap.indent(x, "  ") for x in rest)])


def section(name):
    public = getattr(sf, name)
    parts = [f"### `{name}`"]
    if name.islower() or name == "Screener":
        lines = textwrap.wrap(call(name, public), 100, subsequent_indent=" " * (len(name) + 1))
        parts.append("\n".join(["```text", *lines, "```"]))
    parts.append(as_markdown(inspect.getdoc(public)))
    if inspect.isclass(public) and (items := list(members(public))):
        parts += ["**Members**", "\n".join(items)]
    return "\n\n".join(parts)


def page():
    index = [
        f"- {title}: " + ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
        for title, names in GROUPS.items()
    ]
    parts = [OPENING.strip(), "\n".join(index)]
    for title, names in GROUPS.items():
        parts += [f"## {title}", *map(section, names.split())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
