"""Finds what can be fused in a `forward`, by its data flow, and rewrites those lines as calls of steps.py.

A *branch* is an attention or an MLP. Its input goes only into children, and it returns a child's result:

    q, k = self.q_proj(x), self.k_proj(x)         x, (q, k) = fusion.project(self, x, norm)
    q = self.q_norm(q)                            q = fusion.normed(self, "q_norm", q)
    ...                                           ...
    return self.o_proj(y)                         return fusion.finish(self, y, residual)

A *block* is a decoder layer. It norms a branch's input, and may add to its result:

    h = self.norm(h)                              if fusion.hands_over(self, 0):
    h = self.branch(h)                                h = self.branch(h, norm=..., residual=r)
    h = r + h                                     else: the same three lines, with fusion.normed
"""

import ast
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from finegemm.nn.fusion import source

FUSION = "_finegemm_fusion"  # the module's attribute
NORM, _RESIDUAL, _RESULTS = "_finegemm_norm", "_finegemm_residual", "_finegemm_results"
_METADATA = "shape", "size", "ndim", "dim", "dtype", "device"
# Under these a name may mean something else, or a line may run later.
_SCOPES = ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Yield, ast.YieldFrom


class Branch(NamedTuple):
    input: str  # the first parameter
    projections: tuple[str, ...]  # the children that get it
    output: str | None  # the child whose result is returned,
    returns_tuple: bool  # perhaps first in a tuple
    activation: str | None  # if all that it does is output(activation(projections[0](x)) * projections[1](x))
    norms: tuple[str, ...]  # other children that may be RMSNorms, as of each head's query


class Sublayer(NamedTuple):
    norm: str
    branch: str
    keyword: str | None  # by which the branch gets its input, unless that comes first
    unpacks: bool  # it goes on with the first of the branch's results
    has_residual: bool

    def fits(self, branch: Branch) -> bool:
        can_add = branch.output is not None and branch.returns_tuple == self.unpacks
        return self.keyword in (None, branch.input) and (can_add or not self.has_residual)


Pattern = Branch | tuple[Sublayer, ...]


def _name(node: ast.AST | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _uses(name: str, *nodes: ast.AST) -> list[ast.Name]:
    return [x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name) and x.id == name]


def _callee(node: ast.AST | None) -> str | None:
    """The child's name, for `self.child(...)`."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=child)):
            return child
    return None


def _argument(node: ast.AST | None) -> ast.expr | None:
    """The x of `self.child(x)`."""
    match node:
        case ast.Call(args=[x], keywords=[]) if _callee(node) and not isinstance(x, ast.Starred):
            return x
    return None


def _assigned(node: ast.AST | None) -> tuple[Any, Any]:
    """The target and the value."""
    return (node.targets[0], node.value) if isinstance(node, ast.Assign) and len(node.targets) == 1 else (None, None)


def _first(node: Any) -> tuple[Any, list[ast.expr]]:
    """Of a tuple, and the rest; or the node itself."""
    return (node.elts[0], node.elts[1:]) if isinstance(node, ast.Tuple) and node.elts else (node, [])


def _parsed(text: str, place: ast.AST) -> Any:
    """A statement, on the line of another."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _replace(parent: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for field, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list):
            value[:] = [new if x is old else x for x in value]


def _opening(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The first statements, which always run, once, and set only local names."""
    for statement in body:
        nodes = list(ast.walk(statement))
        writes = [x for x in nodes if isinstance(x, ast.Attribute | ast.Subscript) and isinstance(x.ctx, ast.Store)]
        may_repeat_or_skip = any(isinstance(x, ast.comprehension | ast.IfExp | ast.BoolOp) for x in nodes)
        if not isinstance(statement, ast.Assign | ast.Return) or writes:
            return
        if not may_repeat_or_skip:
            yield statement


def _projections(body: list[ast.stmt], input: str, parents: dict[ast.AST, ast.AST]) -> list[ast.Call]:
    """The calls that get the input, if nothing else sees or changes its values."""
    certain = {x for statement in _opening(body) for x in ast.walk(statement)}
    calls: list[Any] = [parents[x] for x in _uses(input, *body) if getattr(parents[x], "attr", None) not in _METADATA]
    are_plain = all(x in certain and _name(_argument(x)) == input for x in calls)
    if not are_plain or len({*map(_callee, calls)}) < len(calls):
        return []
    return sorted(calls, key=lambda x: (x.lineno, x.col_offset))


def _output(body: list[ast.stmt]) -> tuple[Any, bool]:
    """The call of a child whose result goes nowhere but into the only `return`; and whether that is in a tuple."""
    returns = [x for statement in body for x in ast.walk(statement) if isinstance(x, ast.Return)]
    if returns != body[-1:]:
        return None, False
    result, others = _first(returns[0].value)
    target, value = _assigned(body[-2] if len(body) > 1 else None)
    if (name := _name(result)) and name == _name(target) and not _uses(name, *others):
        result = value
    return result if _argument(result) else None, isinstance(returns[0].value, ast.Tuple)


def _gate(body: list[ast.stmt], projections: list[ast.Call], output: ast.Call | None) -> Any:
    """The activation's call, if the body is nothing but output(activation(gate(x)) * up(x))."""
    match _argument(output):
        case ast.BinOp(left=left, op=ast.Mult(), right=right) if output in (_assigned(body[0])[1], _returned(body[0])):
            for activation, up in (left, right), (right, left):
                if {_argument(activation), up} == {*projections}:
                    return activation
    return None


def _returned(statement: ast.stmt) -> ast.expr | None:
    return statement.value if isinstance(statement, ast.Return) else None


def _take_slice(call: ast.Call, index: int, parents: dict[ast.AST, Any]) -> None:
    """A slice of the one product has gaps between its rows, which only code that splits off the heads can bear."""
    parent, text = parents[call], f"{_RESULTS}[{index}]"
    if getattr(parent, "attr", None) == "view" and isinstance(viewed := parents[parent], ast.Call):
        is_used_up = getattr(parents[viewed], "attr", None) == "transpose" or _argument(parents[viewed]) is viewed
        if is_used_up and any(isinstance(x, ast.Starred | ast.Name) for x in viewed.args):
            parent.attr = "reshape"
            return _replace(parent, call, _parsed(text, call).value)
    _replace(parent, call, _parsed(f"{text}.contiguous()", call).value)


def _quicken_norm(call: Any) -> None:
    quicker = _parsed(f"self.{FUSION}.normed(self, {call.func.attr!r})", call).value
    call.func, call.args = quicker.func, quicker.args + call.args


def _rewrite_branch(tree: ast.FunctionDef, input: str) -> Branch | None:
    body, parents = tree.body, {child: x for x in ast.walk(tree) for child in ast.iter_child_nodes(x)}
    projections, (output, returns_tuple) = _projections(body, input, parents), _output(body)
    if not projections or output in projections:
        return None
    if activation := None if returns_tuple else _gate(body, projections, output):
        projections.sort(key=lambda x: x is not _argument(activation))
    names: Any = tuple(map(_callee, projections))
    calls: list[Any] = [x for x in parents if _argument(x) and x not in (*projections, output)]
    norms = [x for x in calls if "norm" in x.func.attr]
    found = Branch(input, names, _callee(output), returns_tuple, _callee(activation), tuple(x.func.attr for x in norms))

    for i, call in enumerate(projections):
        _take_slice(call, i, parents)
    for call in norms:
        _quicken_norm(call)
    if output:
        finish = _parsed(f"self.{FUSION}.finish(self, ..., {_RESIDUAL})", output).value
        finish.args[1] = output.args[0]
        _replace(parents[output], output, finish)
    first = [f"{input}, {_RESULTS} = self.{FUSION}.project(self, {input}, {NORM})"]
    if activation:
        mlp = f"self.{FUSION}.mlp(self, {input}, {NORM}, {_RESIDUAL})"
        first.insert(0, f"if self.{FUSION}.runs_as_mlp(self): return {mlp}")
    body[:0] = [_parsed(text, body[0]) for text in first]
    tree.args.kwonlyargs += ast.arg(NORM), ast.arg(_RESIDUAL)
    tree.args.kw_defaults += ast.Constant(None), ast.Constant(None)
    return found


def _residual(statement: ast.stmt | None, hidden: str) -> str | None:
    """The r of `hidden = r + hidden`."""
    match _assigned(statement):
        case ast.Name(id=target), ast.BinOp(left=ast.Name(id=a), op=ast.Add(), right=ast.Name(id=b)):
            return (b if a == hidden else a) if target == hidden and (a == hidden) != (b == hidden) else None
    return None


def _sublayer(norming: ast.stmt, calling: ast.stmt, adding: ast.stmt | None) -> tuple[Sublayer, str | None] | None:
    """And its residual's name. The normed values must go into the branch alone."""
    (normed, norm), (target, call) = _assigned(norming), _assigned(calling)
    hidden, (result, others) = _name(normed), _first(target)
    if not (hidden and _name(_argument(norm)) == _name(result) == hidden and (branch := _callee(call))):
        return None
    places = {x.value: x.arg for x in call.keywords if x.arg} | dict.fromkeys(call.args[:1])
    uses = _uses(hidden, call, *others)
    if len(uses) != 1 or uses[0] not in places:
        return None
    residual = _residual(adding, hidden)
    residual = None if residual and _uses(residual, calling) else residual
    return Sublayer(norm.func.attr, branch, places[uses[0]], target is not result, bool(residual)), residual


def _rewrite_block(tree: ast.FunctionDef) -> tuple[Sublayer, ...]:
    body, found, i = tree.body, list[Sublayer](), 0
    while i + 1 < len(body):
        if pair := _sublayer(body[i], body[i + 1], body[i + 2] if i + 2 < len(body) else None):
            (sublayer, residual), index = pair, len(found)
            fused, end = _parsed(ast.unparse(body[i + 1]), body[i + 1]), i + 2 + sublayer.has_residual
            ends = f"f({NORM}=self.{FUSION}.norm(self, {index}), {_RESIDUAL}={residual})"
            fused.value.keywords += _parsed(ends, fused).value.keywords
            choice = _parsed(f"if self.{FUSION}.hands_over(self, {index}): pass", body[i])
            _quicken_norm(_assigned(body[i])[1])
            choice.body, choice.orelse = [fused], body[i:end]
            body[i:end] = [choice]
            found.append(sublayer)
        i += 1
    return tuple(found)


@functools.cache
def rewritten(forward: Callable[..., Any]) -> tuple[Pattern, Callable[..., Any]] | None:
    """What that method is, and its equal for a module that has a fusion."""
    if not (tree := source.tree_of(forward)):
        return None
    tree.body = tree.body[bool(ast.get_docstring(tree)) :]
    parameters = [x.arg for x in tree.args.posonlyargs + tree.args.args]
    has_scopes = any(isinstance(x, _SCOPES) for statement in tree.body for x in ast.walk(statement))
    is_rebound = any(not isinstance(x.ctx, ast.Load) for x in _uses("self", tree))
    if has_scopes or is_rebound or parameters[:1] != ["self"] or len(parameters) < 2 or not tree.body:
        return None
    pattern = _rewrite_branch(tree, parameters[1]) or _rewrite_block(tree)
    return (pattern, source.method_of(tree, forward)) if pattern else None
