"""The two ways in which Python reaches a binary."""

import pytest

from op_builder.live import internals


@pytest.fixture(params=["direct", "stable ABI"])
def way(request, monkeypatch):
    """The second is how a torch with other internals is served."""
    internals.direct_words.cache_clear()
    if request.param == "stable ABI":
        monkeypatch.setattr(internals, "_BUMP_VERSION", "no_such_symbol")
    assert bool(internals.direct_words()) == (request.param == "direct")
    yield request.param
    internals.direct_words.cache_clear()
