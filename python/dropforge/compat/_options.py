"""Refusing the options of other libraries' functions."""

from collections.abc import Mapping
from typing import TypeVar

_Word = TypeVar("_Word")
_Meaning = TypeVar("_Meaning")


def refuse(**used: bool) -> None:
    for name, is_used in used.items():
        if is_used:
            raise ValueError(f"{name}: Dropforge does not support this option")


def pick(name: str, word: _Word, meanings: Mapping[_Word, _Meaning]) -> _Meaning:
    if word not in meanings:
        raise ValueError(f"{name}: expected one of {[*meanings]}, got {word!r}")
    return meanings[word]
