"""An administrator's prices, as a table."""

from pathlib import Path

from fairslice.core.chargeback.model import ANY_MODEL, Prices
from fairslice.core.requests.request import model_words
from fairslice.files.tables import read_table

MAX_PRICES, HIGHEST_PRICE = 1000, 1e9


def read_prices(path: Path) -> Prices:
    by_words: dict[frozenset[str], tuple[str, float]] = {}
    for row in read_table(path, ("model", "price"), max_rows=MAX_PRICES):
        name, price = row.text("model"), row.number("price", 0, HIGHEST_PRICE)
        if not (words := model_words(name)):
            raise row.mistake("model", f"write a name like H100, or {ANY_MODEL} for all other models")
        if by_words.setdefault(words, (ANY_MODEL if words == {ANY_MODEL} else name, price))[1] != price:
            raise row.mistake("model", "an earlier row gives it another price: remove one")
    return Prices(dict(by_words.values()))
