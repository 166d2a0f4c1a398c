"""MkDocs hooks that write the API reference: a page for each public module, from its `__all__`."""

import inspect
import json
import re

import griffe
from mkdocs.structure.files import File

import minilow

# Objects that users are handed, although no `__all__` names their class.
RETURNED = {"minilow.inference": [minilow.inference.frozen.FrozenModel]}
NOTICE = "../minilow/datasets/mnist_sample.md"


def public_modules(module=minilow):
    yield module
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from public_modules(value)


def entries(module):
    """Return the objects on a module's page, by name."""
    found = {name: getattr(module, name) for name in module.__all__}
    found |= {cls.__name__: cls for cls in RETURNED.get(module.__name__, ())}
    return {name: found[name] for name in sorted(found, key=str.lower) if not inspect.ismodule(found[name])}


def members(cls, public):
    """Return the members that `cls` defines, or inherits from a base that has no entry of its own."""
    shown = {each for base in cls.__mro__[1:] if base in public for each in base.__mro__}
    bases = [base for base in cls.__mro__ if base not in shown and base.__module__.startswith("minilow.")]
    return sorted({name for base in bases for name in vars(base) if is_listed(base, name)})


def is_listed(cls, name):
    """Methods and `@property` get entries. Attributes and aliases are left to the docstrings."""
    value = getattr(cls, name, None)
    function = value.fget if isinstance(value, property) else value
    return not name.startswith("_") and getattr(function, "__qualname__", "") == f"{cls.__qualname__}.{name}"


def entry(name, value, public):
    heading, options = "", {}
    if not inspect.isclass(value) and not inspect.isroutine(value):  # such as `config`: describe its class
        heading, value = f"## {name}\n\n", type(value)
        options = {"show_root_heading": False, "show_root_toc_entry": False, "show_bases": False}
    if inspect.isclass(value):
        options["members"] = options["inherited_members"] = members(value, public) or False
    return f"{heading}::: {value.__module__}.{value.__qualname__}\n    options: {json.dumps(options)}"


def page(module, public):
    parts = [f"# {module.__name__}", inspect.getdoc(module) or ""]
    for name in module.__all__:
        if inspect.ismodule(child := getattr(module, name)):
            parts.append(f"- [`{child.__name__}`]({child.__name__}.md): {child.__doc__.splitlines()[0]}")
    return "\n\n".join(parts + [entry(name, value, public) for name, value in entries(module).items()])


def on_files(files, config):
    """Add the pages. A strict build fails on one that the `nav` of mkdocs.yml leaves out."""
    modules = list(public_modules())
    public = {value for module in modules for value in entries(module).values() if inspect.isclass(value)}
    for module in modules:
        files.append(File.generated(config, f"reference/{module.__name__}.md", content=page(module, public)))
    files.append(File.generated(config, "mnist_sample.md", abs_src_path=f"{config.docs_dir}/{NOTICE}"))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace(f"]({NOTICE})", "](mnist_sample.md)")


class PlainText(griffe.Extension):
    """Keeps Markdown from reflowing a docstring's aligned blocks, or reading its formulas as markup."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = "\n\n".join(map(self.paragraph, obj.docstring.value.split("\n\n")))

    @staticmethod
    def paragraph(text):
        if text.startswith("    ") or all(re.search(r"\S {3,}\S", line) for line in text.splitlines()):
            return "```text\n" + inspect.cleandoc(f"\n{text}") + "\n```"
        return re.sub(r"(`[^`]*`)|([*\[])", lambda match: match[1] or f"\\{match[2]}", text)


class Inheritance(griffe.Extension):
    """Gives an override its base's docstring, and keeps `self.name = ...` from hiding a base's property."""

    def on_class(self, *, cls, **_):
        for name, member in list(cls.members.items()):
            inherited = [base.members[name] for base in cls.mro() if name in base.members]
            if "instance-attribute" in member.labels and any("property" in x.labels for x in inherited):
                del cls.members[name]
            elif member.is_function and not member.docstring and not name.startswith("_"):
                member.docstring = next((x.docstring for x in inherited if x.docstring), None)
