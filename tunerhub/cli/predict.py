"""`tunerhub predict`."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from tunerhub.cli.flags import data_entries, given_layers
from tunerhub.commands.predict import to_file
from tunerhub.commands.predict.predictor import Sampling
from tunerhub.generation.samples import Decoding


def predict(arguments: Namespace) -> None:
    sampling = Sampling(Decoding(arguments.max_new_tokens, arguments.temperature, arguments.top_p), arguments.seed)
    file = Path(arguments.to).expanduser()
    data = data_entries(arguments.data)
    request = to_file.Request(arguments.model, data, file, sampling, arguments.resume, arguments.chats)
    with redirect_stdout(sys.stderr):  # A plugin may print.
        to_file.predict(request, given_layers(arguments, {"model.base": arguments.base or None}))
