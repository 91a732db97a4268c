"""What torchrun is finally told, on whichever release is installed."""

import pytest
from torch.distributed import run
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

from tunerhub.libraries import torchrun


@pytest.mark.parametrize(
    ("flags", "endpoint"),
    [
        ([], "localhost:0"),
        (["--master-port=29500"], "127.0.0.1:29500"),
        (["--nnodes=2"], "127.0.0.1:29500"),
        (["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:7"], "127.0.0.1:7"),
    ],
)
def test_one_node_takes_a_free_port_unless_one_is_named(monkeypatch, flags, endpoint):
    configs = []
    monkeypatch.setattr(run, "elastic_launch", lambda config, **_: lambda *_: configs.append(config))
    torchrun.start(torchrun.parse([*flags, "program.py"]), LocalElasticAgent)
    assert [config.rdzv_endpoint for config in configs] == [endpoint]
