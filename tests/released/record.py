"""Records a package's public names and their parameters, from a released checkout's source.

python tests/released/record.py CHECKOUT/vllm_overlay > tests/released/names.json
python tests/released/record.py CHECKOUT/scripts/graft_tool > tests/released/tool_names.json
"""

import ast
import json
import sys
from pathlib import Path


def _parameters(function):
    arguments = function.args
    named = [[a.arg for a in group] for group in (arguments.args, arguments.kwonlyargs)]
    return [*named, bool(arguments.vararg)]


def _is_kernel(function):
    return any("triton.jit" in ast.unparse(d) for d in function.decorator_list)


def _names(body, prefix=""):
    """None for a name that takes no keywords. Device code passes a kernel's arguments in order."""
    for node in body:
        if isinstance(node, ast.FunctionDef):
            plain = not _is_kernel(node) and "property" not in str(
                [ast.unparse(d) for d in node.decorator_list]
            )
            yield prefix + node.name, _parameters(node) if plain else None
        elif isinstance(node, ast.ClassDef):
            yield node.name, None
            yield from _names(node.body, f"{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for name in (n for target in targets for n in ast.walk(target)):
                if isinstance(name, ast.Name):
                    yield prefix + name.id, None


def record(package):
    for path in sorted(package.rglob("*.py")):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        names = _names(ast.parse(path.read_text()).body)
        public = {
            name: parameters
            for name, parameters in names
            if not any(part[0] == "_" and part != "__init__" for part in name.split("."))
        }
        yield module.removesuffix(".__init__"), public


if __name__ == "__main__":
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in record(Path(sys.argv[1])))
    print("{\n" + ",\n".join(lines) + "\n}")
