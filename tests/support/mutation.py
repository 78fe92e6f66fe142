"""Makes copies of a function's source, each with one term left out.

The terms are found in the syntax tree, so they do not depend on the names of local variables, and
a term that is added to a function is mutated with no change to the tests.
"""

import ast
import copy


def without_each_term(source, function, mentioning=""):
    """Yield a description and the module's source, for each term that the function adds up.

    A term is an operand of `+`, or an argument of `max` that is not a constant. `function` may be
    a class, or `Class.method`. Only the statements that contain `mentioning` are changed.
    """
    tree = ast.parse(source)
    for number, node in enumerate(_nodes(tree, function, mentioning)):
        for index in _terms(node):
            mutant = copy.deepcopy(tree)
            term = _leave_out(_nodes(mutant, function, mentioning)[number], index)
            yield f"{function} without {ast.unparse(term)}", ast.unparse(mutant)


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


def _leave_out(node, index):
    """Replace a term with zero, and return the term."""
    zero = ast.Constant(0)
    if isinstance(node, ast.Call):
        term, node.args[index] = node.args[index], zero
    elif index == 0:
        term, node.left = node.left, zero
    else:
        term, node.right = node.right, zero
    return term
