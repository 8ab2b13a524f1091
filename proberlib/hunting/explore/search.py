"""The search itself: send a guess, keep it if it reached new code, study it, and guess again. It touches no server.

Nothing in it depends on chance or on the clock, so one module gives the same requests on every run.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

from proberlib.hunting.explore import guesses
from proberlib.hunting.explore.clues import Clue, Lookup, Numbers, Numeral, Texts, Word, of_literal
from proberlib.hunting.variety.shape import Shape

# Each crash, stuck request or broken reply takes time, and after so many the user has enough to mend.
_MOST_TROUBLES = 12
_ANY_NUMBER = 17

# An object's name, and an address in it.
Block = tuple[str, int]


class Fate(Enum):
    """What came of a request."""

    ANSWERED = auto()
    LEFT_OUT = auto()
    """It could not be sent, or its client was meant to wait."""
    WENT_WRONG = auto()
    """A trial must look into it."""
    ENDED_THE_SERVER = auto()


class Sent(NamedTuple):
    fate: Fate
    new_blocks: Sequence[Block] = ()
    """The code that it was the first to run."""
    clues: Sequence[Clue] = ()
    status: int = 0
    has_run_the_awaited: bool = True


class Place(Protocol):
    """Where the requests go."""

    @property
    def path(self) -> str: ...

    def send(self, shape: Shape, *, study: bool = False, awaited: Sequence[Block] = ()) -> Sent: ...


class Kept(NamedTuple):
    shape: Shape
    status: int
    has_gone_wrong: bool


class Search:
    def __init__(self, place: Place, budget: int, harmful: Sequence[Shape] = ()) -> None:
        """`harmful` are the requests that went wrong in an earlier search."""
        self.kept: list[Kept] = []
        self.budget = budget
        """How many more requests may be sent."""
        self._place = place
        self._troubles = 0
        self._harmful = list(harmful)
        self._tried: set[Shape] = set()
        self._words: dict[str, Shape] = {}
        """Each with the request whose code holds it."""
        self._queues: list[deque[Iterator[Shape]]] = [deque() for _ in range(4)]
        """What the module asked for goes first, then pairs of requests, then its new words, and last all words."""

    def run(self, seeds: Sequence[Shape], clues: Sequence[Clue] = ()) -> None:
        """The first seed is the plain request. `clues` are those that are known before anything is sent."""
        self._follow(seeds[0], clues)
        for shape in seeds:
            self._try(shape)
        while self._can_go_on() and (queue := next(filter(None, self._queues), None)):
            # The sources of guesses take turns, so that a rich one cannot use up the budget.
            source = queue.popleft()
            if guess := next((shape for shape in source if self._is_worth_sending(shape)), None):
                queue.append(source)
                self._try(guess, is_guess=True)

    def _can_go_on(self) -> bool:
        return self.budget > 0 and self._troubles < _MOST_TROUBLES

    def _is_worth_sending(self, shape: Shape) -> bool:
        if replace(shape, name="") in self._tried or any(guesses.has_all_of(shape, one) for one in self._harmful):
            return False
        return guesses.is_sendable(shape)

    def _try(self, shape: Shape, *, is_guess: bool = False) -> None:
        if not self._can_go_on():
            return
        self._tried.add(replace(shape, name=""))
        if is_guess:
            shape = replace(shape, name="")
        sent = self._send(shape)
        if not self._is_news(sent):
            return
        if is_guess and sent.fate is not Fate.ENDED_THE_SERVER:
            shape, sent = self._simplified(shape, sent)
        self._keep(shape, sent)

    def _is_news(self, sent: Sent) -> bool:
        """A request that goes wrong in code that has run before most likely shows the same bug as the first did."""
        if sent.fate is Fate.LEFT_OUT:
            return False
        is_first_trouble = sent.fate is not Fate.ANSWERED and not self._harmful
        return is_first_trouble or bool(sent.new_blocks)

    def _keep(self, shape: Shape, sent: Sent) -> None:
        self.kept.append(Kept(shape, sent.status, sent.fate is not Fate.ANSWERED))
        if sent.fate is Fate.ANSWERED:
            self._follow(shape, [*sent.clues, *self._send(shape, study=True).clues])
        else:
            self._harmful.append(shape)

    def _simplified(self, shape: Shape, first: Sent) -> tuple[Shape, Sent]:
        """A guess has all that its ancestors had. What it does not need would mislead whoever reads of it."""
        candidates = list(guesses.simpler(shape))
        while candidates and self._can_go_on():
            simpler = candidates.pop(0)
            if simpler in self._tried:
                continue
            self._tried.add(simpler)
            sent = self._send(simpler, awaited=first.new_blocks)
            if sent.fate is first.fate and sent.has_run_the_awaited:
                shape, first = simpler, first._replace(status=sent.status, clues=[*first.clues, *sent.clues])
                candidates = list(guesses.simpler(shape))
            elif self._is_news(sent):
                self._keep(simpler, sent)
        return shape, first

    def _send(self, shape: Shape, *, study: bool = False, awaited: Sequence[Block] = ()) -> Sent:
        self.budget -= 1
        sent = self._place.send(shape, study=study, awaited=awaited)
        if sent.fate is Fate.WENT_WRONG:
            self._troubles += 1
        elif sent.fate is Fate.ENDED_THE_SERVER:
            self._troubles = _MOST_TROUBLES
        return sent

    def _follow(self, shape: Shape, clues: Sequence[Clue]) -> None:
        clues = list(dict.fromkeys(clues))
        asked, pairs, names, values = self._queues
        asked.append(self._for_questions(shape, clues))
        pairs.append(guesses.combined(shape, [kept.shape for kept in self.kept if not kept.has_gone_wrong]))
        new = [word for word in dict.fromkeys(_words_in(clues)) if word not in self._words]
        self._words |= dict.fromkeys(new, shape)
        names.append(guess for word in new for guess in guesses.as_a_name(shape, word))
        values.append(guess for word in list(self._words) for guess in guesses.as_a_value(shape, word))
        values.append(guess for word in list(self._words) for guess in guesses.as_a_name(shape, word))

    def _for_questions(self, shape: Shape, clues: Sequence[Clue]) -> Iterator[Shape]:
        yield from guesses.for_lookups(shape, [clue for clue in clues if isinstance(clue, Lookup) and clue.name])
        yield from guesses.with_filler(shape)
        for clue in clues:
            if isinstance(clue, Texts):
                yield from guesses.for_texts(shape, self._place.path, clue)
        numerals = [clue.text for clue in clues if isinstance(clue, Numeral)]
        for numeral in numerals:
            yield from guesses.for_numeral(shape, self._place.path, numeral, _ANY_NUMBER)
        # The last comparisons that a request passes are those in the code that it was the first to reach.
        for clue in reversed(clues):
            if isinstance(clue, Numbers):
                yield from guesses.for_numbers(shape, self._place.path, clue, numerals)


def _words_in(clues: Iterable[Clue]) -> Iterator[str]:
    for clue in clues:
        if isinstance(clue, Word):
            yield clue.text
        elif isinstance(clue, Texts):
            # The name of a header may come from the conf, and so be no literal.
            yield from (word.text for text in clue for word in of_literal(text) if isinstance(word, Word))
