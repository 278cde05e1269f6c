import pytest

from router.tools.loadtest.errors import BenchError
from router.tools.loadtest.files import Request, read_file
from router.tools.loadtest.workloads import Text, Turn

CHAT = '{"messages": [{"role": "user", "content": "café\u2028"}]}'
PROMPT = '{"prompt": "hi"}'
TRACE = '{"timestamp": 1500, "input_length": 600, "output_length": 10, "hash_ids": [0, 1]}'
EARLIER = '{"timestamp": 1000, "input_length": 512, "output_length": 0, "hash_ids": [0]}'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        path = tmp_path / "mine.jsonl"
        path.write_bytes(text.encode(encoding))
        return read_file(path, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        f"{CHAT}\n{PROMPT}\n",
        f"{CHAT}\n{PROMPT}",
        f"\ufeff{CHAT}\r\n{PROMPT}\r\n",
        f"{CHAT}\r{PROMPT}\r",
        f"\n \t\n{CHAT}  \n\n{PROMPT}\n\n",
        f'{{"url": "/v1/chat/completions", "body": {CHAT}}}\n{{"body": {PROMPT}}}',
    ],
)
def test_requests_are_read_however_they_were_saved(read, text):
    assert read(text).requests == (
        Request("/v1/chat/completions", {"messages": [{"role": "user", "content": "café\u2028"}]}),
        Request("/v1/completions", {"prompt": "hi"}),
    )


def test_a_trace_is_sorted_scaled_and_starts_at_zero(read):
    trace = read(f"\ufeff{TRACE}\r\n\r\n{EARLIER}\r\n", scale=0.5)
    assert trace.times_s == (0, 0.5)
    assert trace.turns == (Turn((Text(0, 256),), 1), Turn((Text(0, 256), Text(1, 44)), 5))


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (PROMPT, '{"prompt": "hi', "one JSON object"),
        (PROMPT, f"[{PROMPT}]", "is an array; `jq"),
        (PROMPT, "// a comment", "at '// a comment'"),
        (PROMPT, '{"prompt": "é", "top_p": NaN}', "at 'NaN}'"),
        (PROMPT, '{"text": "hi"}', "needs `messages`"),
        (PROMPT, '{"messages": "hi"}', r"\$\.messages"),
        (PROMPT, f'{{"url": "/v1/embeddings", "body": {PROMPT}}}', "/v1/embeddings"),
        (TRACE, PROMPT, "timestamp"),
        (TRACE, TRACE.replace("1500", '"nan"'), "milliseconds"),
        (TRACE, TRACE.replace("600", "-1"), "input_length"),
        (TRACE, TRACE.replace("600", "6000"), "needs 12 `hash_ids`"),
    ],
)
def test_a_bad_line_is_named_by_number(read, good, bad, cause):
    with pytest.raises(BenchError, match=f"mine.jsonl, line 3: .*{cause}"):
        read(f"{good}\r\n\r\n{bad}\r\n")


def test_an_empty_file_is_refused(read):
    with pytest.raises(BenchError, match="holds no requests"):
        read("\ufeff\n\n")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_and_not_misread(read, encoding):
    with pytest.raises(BenchError, match="save it as UTF-8"):
        read('{"prompt": "café"}', encoding)
