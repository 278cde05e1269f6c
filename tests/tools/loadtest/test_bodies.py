import copy
import json

from router.tools.loadtest.bodies import BodyWriter
from router.tools.loadtest.feed import Feed
from router.tools.loadtest.files import Request, RequestFile
from router.tools.loadtest.words import WORDS, words
from router.tools.loadtest.workloads import Image, Text, Turn

CHAT = "/v1/chat/completions"


def written(request, salt="a", **options):
    return json.loads(BodyWriter("listed", **options).write(request, salt)[1])


def test_a_longer_text_extends_a_shorter():
    assert words("key", 500).startswith(words("key", 20))
    assert len(words("key", 500).split()) == 500
    assert set(words("key", 10_000).split()) == set(WORDS)


def test_a_turn_becomes_a_streamed_chat_request():
    turn = Turn((Text(0, 3, "system"), Image(1, 8, 8), Text(2, 2)), output_tokens=9)
    assert written(turn, media_url="http://tester") == {
        "model": "listed",
        "messages": [
            {"role": "system", "content": words("a-0", 3)},
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": "http://tester/a-1.jpg"}},
                    {"type": "text", "text": words("a-2", 2)},
                ],
            },
        ],
        "max_tokens": 9,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_a_users_request_keeps_its_words_but_shares_no_cache_across_salts():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    text = {"type": "text", "text": "What is this?"}
    body = {"model": "mine", "messages": [{"role": "user", "content": [image, text]}]}
    request = Request(CHAT, copy.deepcopy(body))
    one, two = written(request, "a"), written(request, "b")
    assert one["cache_salt"] != two["cache_salt"]
    (image_one, text_one), (image_two, _) = (b["messages"][0]["content"] for b in (one, two))
    assert image_one.pop("uuid") != image_two.pop("uuid")
    assert (one["model"], image_one, text_one) == ("mine", image, text)
    assert request.body == body


def test_options_replace_a_users_model_and_length():
    request = Request(CHAT, {"model": "mine", "messages": [], "max_completion_tokens": 500})
    body = written(request, force_model=True, output_tokens=3)
    assert (body["model"], body["max_tokens"]) == ("listed", 3)
    assert "max_completion_tokens" not in body


def test_each_lap_of_a_file_has_its_own_salt():
    requests = tuple(Request("/v1/completions", {"prompt": prompt}) for prompt in "xy")
    feed = Feed(RequestFile("mine", requests), BodyWriter("listed"))
    bodies = []
    for _ in range(4):
        with feed.next_request() as (_, body):
            bodies.append(json.loads(body))
    assert [body["prompt"] for body in bodies] == list("xyxy")
    salts = [body["cache_salt"] for body in bodies]
    assert salts[0] == salts[1] != salts[2] == salts[3]
