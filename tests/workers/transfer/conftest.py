from pathlib import Path

import pytest

from tests.support.pipeline import provider_table
from tests.workers.transfer.local_runs import PRICES, Provider


@pytest.fixture
def provider(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Provider() as server:
        tables = provider_table("a", server.url, more=PRICES) + provider_table("b", server.url, more=PRICES)
        tables += provider_table("down", server.url + "/down", more=PRICES) + provider_table("unpriced", server.url)
        tables += provider_table("narrow", server.url, more="concurrency = 2")
        Path("m.toml").write_text(tables + '[models]\n"*" = ["down/m", "unpriced/m", "b/m"]')
        yield server
