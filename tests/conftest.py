import pytest
from hypothesis import settings

from kvcache import POLICIES, Decoder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def model():
    return Decoder()


@pytest.fixture(params=POLICIES)
def policy(request):
    return request.param


@pytest.fixture(params=[name for name in POLICIES if name != "none"])
def caching_policy(request):
    return request.param
