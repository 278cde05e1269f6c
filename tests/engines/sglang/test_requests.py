import pickle

import pytest

from router.engines import sglang
from router.protocol.apis import CHAT
from router.protocol.request import Caller, read_request


@pytest.mark.parametrize(("value", "routes"), [(b'"a"', 0), (b"null", 1)])
def test_a_field_that_no_token_shows_counts_when_another_process_read_the_body(value, routes):
    request = read_request(CHAT.path, b'{"messages": [], "extra_key": %b}' % value, Caller(1))
    request.detach()
    assert len(sglang.layout_routes(CHAT, pickle.loads(pickle.dumps(request)))) == routes
