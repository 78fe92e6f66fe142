"""Makes copies of a function's source, each with one term left out.

The terms are found in the syntax tree, so they do not depend on the names of local variables, and
a term that is added to a function is mutated with no change to the tests.
"""

import ast


def terms_of(source, function, mentioning=""):
    """Return the text of each term that a function adds up.

    A term is an operand of `+`, or an argument of `max` that is not a constant. `function` may be
    a class, or `Class.method`. Only the statements that contain `mentioning` are searched.
    """
    places = _places(ast.parse(source), function, mentioning)
    return [ast.unparse(_operands(node)[index]) for node, index in places]


def without_term(source, number, function, mentioning=""):
    """Return the module's source, with zero in place of one of the terms that `terms_of` lists."""
    tree = ast.parse(source)
    node, index = _places(tree, function, mentioning)[number]
    if _is_sum(node):
        setattr(node, ("left", "right")[index], ast.Constant(0))
    else:
        node.args[index] = ast.Constant(0)
    return ast.unparse(tree)


def _places(tree, function, mentioning):
    return [(node, index) for node in _nodes(tree, function, mentioning) for index in _terms(node)]


def _operands(node):
    return [node.left, node.right] if _is_sum(node) else node.args


def _nodes(tree, function, mentioning):
    for name in function.split("."):
        [tree] = [node for node in tree.body if getattr(node, "name", None) == name]
    statements = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr)
        if mentioning in ast.unparse(node)
    ]
    return [node for statement in statements for node in ast.walk(statement)]


def _terms(node):
    """Return the indexes of a node's terms. A sum inside a sum is left to its own node."""
    if _is_sum(node):
        return [index for index, side in enumerate((node.left, node.right)) if not _is_sum(side)]
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "max" and len(node.args) > 1:
        return [index for index, arg in enumerate(node.args) if not isinstance(arg, ast.Constant)]
    return []


def _is_sum(node):
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
