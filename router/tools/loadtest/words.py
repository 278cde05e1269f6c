"""Filler text with a known length in tokens."""

import hashlib

# One word for each value of a byte. All have four letters, so equal lengths in tokens are equal
# lengths in bytes; and all are common enough to be one token after a space.
_VOCABULARY = """
    able also area army away baby back ball band bank base bear beat best bill bird blue boat
    body book both busy call calm camp card care case cash cell city club coat code cold come
    cool copy core cost crew dark data date deal deep door draw drop each earn east easy edge
    else even ever face fact fair fall farm fast feel file fill film fine fire firm five flat
    flow food foot form four free from fuel full fund gain game gate gift girl give glad goal
    gold good grow hair half hall hand hard have head hear heat help here high hold home hope
    hour huge idea into iron item join jump just keep kind king know lake land last lead left
    less life lift like line link list live load look lose love main make many mark meal mean
    meet mind miss more most move much must name near need news next nine note once only open
    over page pair park part pass past path plan play pool poor post pull push race rain rate
    read real rest ride ring rise risk road rock role room rule salt same sand save seat seed
    seem send ship shop show side sign size skin slow snow soft soil some song soon sort star
    stay step stop such sure take talk task team tell term text that them they this time tool
    town tree true turn type very view walk wall warm wave week well west what when wide with
    wood word work year
"""
WORDS = _VOCABULARY.split()
_LETTERS = [bytes(ord(word[column]) for word in WORDS) for column in range(4)]


def words(key: str, count: int) -> str:
    """`count` words that `key` decides, each after a space. A longer text extends a shorter."""
    picks = hashlib.shake_128(key.encode()).digest(count)
    # Filling one letter of every word at a time keeps the per-word work out of Python.
    text = bytearray(b" " * (5 * count))
    for column, letters in enumerate(_LETTERS, start=1):
        text[column::5] = picks.translate(letters)
    return text.decode()
