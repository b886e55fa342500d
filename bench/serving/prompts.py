"""Prompts of one, three and five cache blocks of 128 tokens. Each answer lies near the start of its prompt."""

_GOODS = ("flour", "rope", "candles", "salt", "nails", "tea", "wool")
_TOWNS = ("Lisbon", "Bergen", "Genoa", "Dublin", "Riga")


def _ship_log(fact: str, days: int, question: str) -> str:
    entries = (
        f"On day {day} the ship took on {7 * day % 23 + 2} crates of {_GOODS[day % 7]} in {_TOWNS[day % 5]}."
        for day in range(1, days + 1)
    )
    return " ".join([fact, *entries, question])


PROMPTS = [
    _ship_log("The captain's name is Matilda Brook.", 2, "The captain's name is"),
    _ship_log("The ship is called the Silver Heron.", 15, "As was said at the start, the ship is called"),
    _ship_log("The cook was born in a village near Naples.", 28, "As was said at the start, the cook was born"),
]
