"""Marks up a study's words: the works that it cites, and its terms where they are first used."""

import re
from collections.abc import Callable, Mapping

from markupsafe import Markup, escape

URL = r"https?://[^\s<>\"]*[^\s<>\".,;)]"


def cite(text: str, links: Mapping[str, str]) -> Markup:
    """Links each work that is in `links`, and each web address that the text spells out."""

    def link(words: str) -> Markup:
        address = links.get(words, words)
        if not re.fullmatch(r"https?://\S+", address):
            return escape(words)
        return Markup('<a href="{}" rel="noreferrer">{}</a>').format(address, words)

    return _replace("|".join([*_longest_first(links), URL]), text, link)


def define(text: str, terms: Mapping[str, str], anchor: str) -> Markup:
    """Links the first use of each term to its meaning, whose id is `anchor` and its number."""
    unused = {term.lower(): (n, meaning) for n, (term, meaning) in enumerate(terms.items(), 1)}

    def link(words: str) -> Markup:
        if not (found := unused.pop(words.lower(), None)):
            return escape(words)
        return Markup('<a class="term" href="#{}-{}" title="{}">{}</a>').format(
            anchor, *found, words
        )

    pattern = rf"(?i)(?<!\w)(?:{'|'.join(_longest_first(terms))})(?=s?(?!\w))"
    return _replace(pattern, text, link) if terms else escape(text)


def _longest_first(phrases: Mapping[str, str]) -> list[str]:
    return [re.escape(phrase) for phrase in sorted(phrases, key=len, reverse=True) if phrase]


def _replace(pattern: str, text: str, markup: Callable[[str], Markup]) -> Markup:
    """All that does not match is escaped."""
    pieces, end = [], 0
    for match in re.finditer(pattern, text):
        pieces += [text[end : match.start()], markup(match[0])]
        end = match.end()
    return Markup().join([*pieces, text[end:]])
