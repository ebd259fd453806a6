"""Lists the public interface of the tfrobust that is imported.

`python tests/released/interface.py > tests/released/interface_0_2.json` records that of a release.
"""

import dis
import functools
import importlib
import inspect
import json
import pkgutil
import re
import typing

import typer

import tfrobust
import tfrobust.cli

MODULES = ("tfrobust", "tfrobust.models", "tfrobust.serving", "tfrobust.onnx_backend")

# What only pydantic, Keras or the loop calls is no part of the interface.
_PUBLIC = re.compile(r"(?!model_config|on_|last_logs|losses)[a-z]|__(iter|len|call|getitem)__")


def current_interface():
    """Returns the public names and keys, the parameters of each callable, and the flags."""
    objects = {}
    for module in map(importlib.import_module, MODULES):
        objects |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    results = _results()
    for owner, kind in {**objects, **results}.items():
        if inspect.isclass(kind):
            objects |= {f"{owner}.{name}": value for name, value in _members(kind).items()}
    return {
        "names": sorted(objects),
        "parameters": {name: _parameters(each) for name, each in objects.items() if _is_code(each)},
        "bases": {name: _base(each) for name, each in objects.items() if inspect.isclass(each)},
        "commands": _commands(),
    }


def _results():
    """Returns the classes that are not exported, and that the manual shows as results."""
    makers = ["audit_dataset", "evaluate_robust", "fit_robust", "onnx_backend.prepare"]
    found = {
        f"{name}()": typing.get_type_hints(functools.reduce(getattr, name.split("."), tfrobust))
        for name in makers
    }
    found = {name: hints["return"] for name, hints in found.items()}
    (found["audit_dataset().classes[]"],) = typing.get_args(
        typing.get_type_hints(found["audit_dataset()"])["classes"]
    )
    found["fit_robust().counts[]"] = inspect.getmodule(found["fit_robust()"]).EpochCounts
    return found


def _members(kind):
    """Returns the public methods, properties and fields that tfrobust's own classes define."""
    members = {}
    for own in (each for each in kind.__mro__ if each.__module__.startswith("tfrobust.")):
        members |= {name: getattr(kind, name, None) for name in vars(own)}
        fields = list(inspect.get_annotations(own))
        if inspect.isfunction(vars(own).get("__init__")):
            steps = dis.get_instructions(own.__init__)
            fields += [each.argval for each in steps if each.opname == "STORE_ATTR"]
        members |= dict.fromkeys(fields)
    return {name: value for name, value in members.items() if _PUBLIC.match(name)}


def _is_code(value):
    if inspect.isclass(value):
        return inspect.isfunction(value.__init__) and value is not tfrobust.LearnerConfig
    return inspect.isfunction(value) or inspect.ismethod(value)


def _parameters(function):
    """Returns each parameter as `name`, `name=default`, `*args` or `**kwargs`, and `*` as typed."""
    listed = []
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    for each in signature.parameters.values():
        if each.name == "self" or (each.name[0] == "_" and each.kind is not each.VAR_KEYWORD):
            continue
        if each.kind is each.KEYWORD_ONLY and not {"*", "*args"} & set(listed):
            listed.append("*")
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            listed.append("*args" if each.kind is each.VAR_POSITIONAL else "**kwargs")
        elif each.default is each.empty:
            listed.append(each.name)
        else:
            is_plain = isinstance(each.default, str | int | float | tuple | None)
            listed.append(f"{each.name}={repr(each.default) if is_plain else '...'}")
    return listed


def _base(kind):
    """Returns the first class from another library that `kind` derives from."""
    foreign = (each for each in kind.__mro__ if not each.__module__.startswith("tfrobust."))
    return next(foreign).__name__


def _commands():
    """Returns the arguments of each command in order, and then its flags."""
    commands = {}
    for name in (each.name for each in pkgutil.iter_modules(tfrobust.cli.__path__)):
        command = getattr(importlib.import_module(f"tfrobust.cli.{name}"), name, None)
        if command is not None and name != "main":
            app = typer.Typer(add_completion=False)
            app.command()(command)
            parameters = typer.main.get_command(app).params
            words = [(w, each) for each in parameters for w in (*each.opts, *each.secondary_opts)]
            arguments = [w + "=" * (not each.required) for w, each in words if w[0] != "-"]
            flags = [w + "=" * (not each.required) for w, each in words if w[0] == "-"]
            commands[name] = [*arguments, "*", *flags]
    return commands


if __name__ == "__main__":
    text = json.dumps(current_interface(), indent=1)
    print(re.sub(r"\n {3}|\n {2}(?=\])", "", text.replace(",\n   ", ", ")))
