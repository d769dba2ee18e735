"""Make a failing case smaller while it keeps failing in the same way."""

import ast
import copy
from dataclasses import replace


def shrink(case, still_fails, attempts):
    for smaller in (_without_directives, _simpler_source, _without_directives):
        skipped = 0
        while attempts and (candidate := next((c for n, c in enumerate(smaller(case)) if n >= skipped), None)):
            attempts -= 1
            if still_fails(candidate):
                case = candidate
            else:
                skipped += 1
    return case


def _without_directives(case):
    if case.views:
        yield replace(case, views=False)
    directives = case.directives
    for stage, listed in directives.items():
        yield case.scheduled({name: kept for name, kept in directives.items() if name != stage})
        for position in reversed(range(len(listed))):
            yield case.scheduled({**directives, stage: listed[:position] + listed[position + 1 :]})


def _simpler_source(case):
    """Each operation in turn gives way to one of its operands, and each option is left out."""
    tree = ast.parse(case.source.strip())
    for position, node in enumerate(ast.walk(tree)):
        for part in _stand_ins(node):
            changed = copy.deepcopy(tree)
            spot = list(ast.walk(changed))[position]
            spot.__class__, spot.__dict__ = type(part), vars(copy.deepcopy(part))
            yield _without_unused(case, changed.body[0])


def _stand_ins(node):
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    if not isinstance(node, ast.Call):
        return []
    options = [ast.Call(node.func, node.args, [k for k in node.keywords if k is not left]) for left in node.keywords]
    name = ast.unparse(node.func).rpartition(".")[2]
    if name in ("compute", "scan", "reduce", "scatter", "sum", "prod", "max", "min", "argmax", "argmin"):
        return [call for call, left in zip(options, node.keywords, strict=True) if left.arg != "name"]
    if name in ("astype", "get", "size", "require"):
        return [node.func.value] * (name == "astype")
    return node.args[name == "where" :]


def _names(tree):
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _without_unused(case, function):
    needed, body = set(), []
    for statement in reversed(function.body):
        if not isinstance(statement, ast.Assign) or _names(statement.targets[0]) & needed:
            body.insert(0, statement)
            needed |= _names(statement)
    kept = [pair for pair in zip(function.args.args, case.tensors, strict=True) if pair[0].arg in needed]
    function.body, function.args.args = body, [parameter for parameter, _ in kept]
    return replace(case, source=ast.unparse(function) + "\n", tensors=[tensor for _, tensor in kept])
