"""The commands that do the work advise their own flags, for which an ms-swift command line has others."""

import re

_OF_ALL = {"--base": "--model, beside --adapters"}
_OF_TRAINING = {"--resume": "--resume_from_checkpoint", "--work-dir": "--output_dir", "--data": "--dataset"}
_OF_COMMANDS = {
    "infer": {"--to": "--result_path", "--predictions": "--result_path", "--data": "--val_dataset"},
    "deploy": {"--names": "--served_model_name, or NAME=PATH in --adapters"},
    "export": {
        "--to": "--output_dir",
        "--merge": "--merge_lora true",
        "--overwrite": "--exist_ok true",
        "--public": "--hub_private_repo false",
    },
}
_FLAG_OR_COMMAND = re.compile(r"`?tunerhub \w+ [^`\n]*|--[\w-]+")


def with_its_flags(message: str, command: str) -> str:
    """Flags within a whole command of ours are right as they are."""
    known = _OF_ALL | _OF_COMMANDS.get(command, _OF_TRAINING)
    named = [f"{flag} is {known[flag]}" for flag in dict.fromkeys(_FLAG_OR_COMMAND.findall(message)) if flag in known]
    return f"{message}\nIn `swift {command}`, {'; '.join(named)}." if named else message
