"""The small wrong edits that can be made to a source file."""

import ast
import copy
from typing import NamedTuple

_PAIRS = [(ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq), (ast.In, ast.NotIn), (ast.Is, ast.IsNot)]
_PAIRS += [(ast.Add, ast.Sub), (ast.BitAnd, ast.BitOr), ("min", "max"), ("any", "all")]
_OPPOSITE = {a: b for pair in _PAIRS for a, b in (pair, pair[::-1])}


class Mutant(NamedTuple):
    function: str
    line: int
    edit: str
    source: str


def mutants(source):
    tree = ast.parse(source)
    for function, parent, node in _places(tree):
        for replacement in _replacements(parent, node):
            # Copying with this memo swaps the one node and leaves the tree as it is.
            mutated = ast.unparse(copy.deepcopy(tree, {id(node): replacement}))
            yield Mutant(function, node.lineno, f"{_short(node)} -> {_short(replacement)}", mutated)


def _short(node):
    return ast.unparse(node).partition("(")[0] if isinstance(node, ast.Raise) else ast.unparse(node)


def _places(parent, function=None):
    """Every node in a function's body, except annotations and the wording of messages."""
    for field, value in ast.iter_fields(parent):
        for node in value if isinstance(value, list) else [value]:
            if not isinstance(node, ast.AST) or field in ("annotation", "returns") or isinstance(node, ast.JoinedStr):
                continue
            if function:
                yield function, parent, node
            if not isinstance(node, ast.Raise):
                yield from _places(node, function or (node.name if isinstance(node, ast.FunctionDef) else None))


def _replacements(parent, node):
    if isinstance(parent, ast.If | ast.IfExp) and node is parent.test:
        yield from (ast.Constant(True), ast.Constant(False))
    match node:
        case ast.Compare():
            for index, operator in enumerate(node.ops):
                yield _but(node, ops=[*node.ops[:index], _OPPOSITE[type(operator)](), *node.ops[index + 1 :]])
        case ast.BoolOp():
            for dropped in node.values:
                yield _but(node, values=[value for value in node.values if value is not dropped])
        case ast.BinOp() | ast.AugAssign() if type(node.op) in _OPPOSITE:
            yield _but(node, op=_OPPOSITE[type(node.op)]())
        case ast.UnaryOp(op=ast.Not() | ast.USub()):
            yield node.operand
        case ast.Call(func=ast.Name(id=name)) if name in _OPPOSITE:
            yield _but(node, func=ast.Name(_OPPOSITE[name]))
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value)) if isinstance(parent, ast.Compare | ast.BinOp):
            yield ast.Constant(value + 1)
        case ast.Raise():
            yield ast.Pass()


def _but(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed
