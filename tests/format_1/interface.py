"""The public interface, as data that can be compared with that of a release."""

import inspect

import typer

import tilewright as tw
import tilewright.export
from tests.format_1.cases import FOLDER
from tilewright import cli, ops


def _parameters(function):
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def python_names():
    """Each name with its parameters as [name, kind] or [name, kind, default]; None for what users do not call."""
    found = {}
    for module in tw, ops, ops.compat, tilewright.export:
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    kernel = tw.load(FOLDER / "mixed_cpu.twk")
    for each in tw.spec((1,)), tw.const([1.0]), ops.relu, kernel, tw.Schedule(), tw.Error("text"):
        kind = next(kind for kind in type(each).__mro__ if kind.__name__ in tw.__all__)
        names = [name for name in dir(each) if not name.startswith("_") and name not in dir(Exception)]
        for name in names:
            is_property = isinstance(inspect.getattr_static(each, name), property)  # some work only inside an op
            found[f"tilewright.{kind.__name__}.{name}"] = None if is_property else getattr(each, name)
    found["tilewright.Kernel.__call__"] = kernel.__call__
    made_by_others = tw.Kernel, tw.Op, tw.Spec, tw.Tensor
    return {
        name: _parameters(each) if callable(each) and not any(each is kind for kind in made_by_others) else None
        for name, each in found.items()
    }


def commands(command=None, name="tilewright"):
    """Each command with its arguments, in order, and with every spelling of its options."""
    command = command or typer.main.get_command(cli.app)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each not in arguments]
    found = {
        name: {
            "arguments": len(arguments),
            "required": sum(each.required for each in command.params),
            "options": {
                spelling: "flag" if each.is_flag else "repeated" if each.multiple else "value"
                for each in options
                for spelling in each.opts
            },
        }
    }
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found
