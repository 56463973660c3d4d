"""A Griffe extension that shows the source as its users see it."""

import dataclasses
import importlib
import inspect
import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
GUIDE = re.compile(r"`*docs/([\w-]+\.md)`*")


class UsersView(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Make code blocks of a docstring's examples, and links of the guides that it names."""
        if obj.docstring:
            text = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = GUIDE.sub(r"[\1](../\1)", text)

    def on_package(self, *, pkg, **_):
        classes = {x.path: x for x in _exported(pkg) if x.is_class}
        for cls in classes.values():
            _adopt_private_bases(cls, classes)
            if pkg.name == "agnostic":  # importing the core imports no framework
                _sign_dataclass(cls)
        # A member without a docstring is left out where the signature or a public base shows it.
        repeats = [(cls, name) for cls in classes.values() for name in _repeats(cls, classes)]
        for cls, name in repeats:
            cls.del_member(name)


def _exported(module):
    for name in module.exports or ():
        member = module[name]
        if member.is_module:
            yield from _exported(member)
        else:
            yield member.final_target if member.is_alias else member


def _adopt_private_bases(cls, public):
    for base in cls.mro():
        if base.path in public:
            break
        for name, member in base.members.items():
            if name not in cls.members and not name.startswith("_"):
                cls.set_member(name, griffe.Alias(name, member))


def _sign_dataclass(cls):
    """Take the signature from the real class, since the source declares settings by calls."""
    real = getattr(importlib.import_module(cls.module.path), cls.name)
    if not dataclasses.is_dataclass(real) or "__init__" in cls.members:
        return
    parameters = griffe.Parameters(griffe.Parameter("self"))
    for name, parameter in inspect.signature(real).parameters.items():
        default = parameter.default
        parameters.add(
            griffe.Parameter(
                name,
                annotation=cls.all_members[name].annotation,
                kind=griffe.ParameterKind[parameter.kind.name.lower()],
                default=None if default is parameter.empty else repr(default),
            )
        )
    cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _repeats(cls, public):
    shown = {name for base in cls.mro() if base.path in public for name in base.members}
    shown |= {parameter.name for parameter in cls.parameters}
    return [
        name
        for name, member in cls.members.items()
        if name in shown and not name.startswith("_") and not member.docstring
    ]
