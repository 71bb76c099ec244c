"""Writes the API reference and the tables of flags. Run it as `python -m docs.generate`."""

import argparse
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from tests import public_api

DOCS = Path(__file__).parent
MARK = "<!-- `python -m docs.generate` writes the rest of this page. -->\n"
COMMANDS = ["train.main", "eval.main", "train.prepare", "train.simulate"]
COMMANDS += ["train.import_checkpoint", "train.export", "eval.doctor"]


def pages() -> dict[Path, str]:
    """The text that each generated page should have. What stands above the mark is kept."""
    bodies = {DOCS / "api.md": _api(), DOCS / "flags.md": _flags()}
    return {
        path: path.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"
        for path, lines in bodies.items()
    }


def _api() -> Iterator[str]:
    for module, names in public_api.exported().items():
        yield f"\n## {module}\n"
        for name, value in names.items():
            yield _entry(name, value)
            for member, method in public_api.members(value).items():
                yield "    " + _entry(f".{member}", method)


def _entry(name: str, value: object) -> str:
    return f"- **`{name}`**{_signature(value)}<br>{_summary(value)}".removesuffix("<br>")


def _signature(value: object) -> str:
    """The arguments and their defaults. Types are left to `help`, to keep the page short."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, public_api.OPAQUE)):
        return ""
    if inspect.isclass(value) and value.__init__ is object.__init__:
        return ""
    given = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters
    shown = [
        p.replace(annotation=p.empty, default=_default(p.default))
        for p in given.values()
        if p.name != "self"
    ]
    return f"`{inspect.Signature(shown)}`".replace("=Ellipsis", "=...")


def _default(value: object) -> object:
    # The text of another object may hold its address, or change with the version of JAX.
    is_plain = isinstance(value, bool | int | float | str | tuple | None)
    return value if is_plain or value is inspect.Parameter.empty else ...


def _summary(value: object) -> str:
    """The first sentence of the docstring."""
    # A decorator such as `register_map` is a registry's method, whose docstring names no part.
    if kind := inspect.ismethod(value) and getattr(value.__self__, "kind", None):
        return f"A decorator that registers your {kind}, under a given name or its own."
    # A class would inherit another library's docstring, and a dataclass makes one of its fields.
    text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
    if not text or text.startswith(f"{getattr(value, '__name__', '')}("):
        return ""
    paragraph = " ".join(text.strip().split("\n\n")[0].split())
    return re.split(r"(?<!\bal\.)(?<=[.?]) (?=[A-Z`])", paragraph)[0]


def _flags() -> Iterator[str]:
    for module in COMMANDS:
        parser = importlib.import_module(module).make_parser()
        tasks = [
            task
            for action in parser._actions
            if isinstance(action, argparse._SubParsersAction)
            for task in action.choices.values()
        ]
        yield f"\n## {parser.prog}\n\n{parser.description}"
        if not tasks:
            yield from _table(_rows(parser))
            continue
        # The flags that nearly every task has are listed once.
        rows = {task: _rows(task) for task in tasks}
        shared = [r for r in rows[tasks[0]] if sum(r not in own for own in rows.values()) <= 3]
        yield "\nEvery task that takes a model has these flags:"
        yield from _table(shared)
        for task, own in rows.items():
            takes_model = any(row.startswith("| `--workdir") for row in own)
            yield f"\n### {task.prog}\n\n{_sentence(task.description)} {task.epilog or ''}".rstrip()
            yield from _table([row for row in own if not (takes_model and row in shared)])


def _sentence(text: str | None) -> str:
    return f"{text[0].upper()}{text[1:].rstrip('.')}." if text else ""


def _table(rows: list[str]) -> list[str]:
    return ["\n| Flag | Meaning | Default |\n|---|---|---|", *rows]


def _rows(parser: argparse.ArgumentParser) -> list[str]:
    return [_row(a) for a in parser._actions if a.dest != "help" and a.help != argparse.SUPPRESS]


def _row(action: argparse.Action) -> str:
    name = action.option_strings[0] if action.option_strings else action.dest
    takes_value = action.option_strings and action.nargs != 0
    # A bar would end the cell, and the two renderers of Markdown escape it differently.
    value = f"={action.metavar or 'VALUE'}".replace("|", "/") if takes_value else ""
    choices = ", ".join(f"`{choice}`" for choice in action.choices or ())
    meaning = "; ".join(filter(None, [choices, (action.help or "") % vars(action)]))
    has_default = takes_value and action.default not in (None, [], argparse.SUPPRESS)
    default = "required" if action.required else f"`{action.default}`" if has_default else ""
    return f"| `{name}{value}` | {meaning} | {default} |"


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
