"""Writes tests/compat/swift/arguments.json from ms-swift's own classes: each argument, its commands and its default."""

import dataclasses
import json
import subprocess
import sys

from peers import HERE, python_of

FILE = HERE.parent / "tests" / "compat" / "swift" / "arguments.json"


def write() -> None:
    from swift import arguments

    names = {"sft": "Sft", "pt": "Pretrain", "rlhf": "RLHF", "infer": "Infer", "deploy": "Deploy", "export": "Export"}
    found: dict[str, tuple[list[str], list[object]]] = {}
    for command, name in names.items():
        for field in dataclasses.fields(getattr(arguments, f"{name}Arguments")):
            if field.init:
                default = field.default_factory() if field.default is dataclasses.MISSING else field.default
                commands, defaults = found.setdefault(field.name, ([], []))
                commands.append(command)
                defaults += [] if default in defaults else [default]
    lines = (f"{json.dumps(name)}: {json.dumps([' '.join(found[name][0]), found[name][1]])}" for name in sorted(found))
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        write()
    else:
        subprocess.run([python_of("swift"), __file__, "inside"], check=True)
