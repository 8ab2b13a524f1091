"""The search itself: send a guess, keep it if it reached new code, study it, and guess again. It touches no server.

Nothing in it depends on chance or on the clock, so one module gives the same requests on every run.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

from proberlib.hunting.explore import guesses
from proberlib.hunting.explore.clues import Block, Clue, Lookup, Numbers, Numeral, Texts, Word, of_literal
from proberlib.hunting.variety.shape import Shape

# Each crash, stuck request or broken reply takes time, and after so many the user has enough to mend.
_MOST_TROUBLES = 12
_ANY_NUMBER = 17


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
    """The code that it has run, and that no request which was answered had run before."""
    clues: Sequence[Clue] = ()
    status: int = 0
    has_run_the_awaited: bool = True


class Destination(Protocol):
    """Where the requests go."""

    @property
    def path(self) -> str: ...

    def send(self, shape: Shape, *, study: bool = False, awaited: Sequence[Block] = ()) -> Sent: ...


class _Guess(NamedTuple):
    shape: Shape
    aim: Sequence[Block] = ()
    """The test of a character that it is meant to pass."""


class Kept(NamedTuple):
    shape: Shape
    status: int
    has_gone_wrong: bool


class Search:
    def __init__(self, place: Destination, budget: int, harmful: Sequence[Shape] = ()) -> None:
        """`harmful` are the requests that went wrong in an earlier search."""
        self.kept: list[Kept] = []
        self.budget = budget
        """How many more requests may be sent."""
        self._place = place
        self._troubles = 0
        self._harmful = list(harmful)
        self._blocks_of_harmful: set[Block] = set()
        self._tried: set[Shape] = set()
        self._words: list[str] = []
        self._queues: list[deque[Iterator[_Guess]]] = [deque() for _ in range(4)]
        """What the module asked for goes first, then pairs of requests, then its new words, and last all words."""

    def run(self, seeds: Sequence[Shape], clues: Sequence[Clue] = ()) -> None:
        """The first seed is the plain request. `clues` are those that are known before anything is sent."""
        self._follow(seeds[0], clues)
        for shape in seeds:
            self._try(shape)
        while self._can_go_on() and (queue := next(filter(None, self._queues), None)):
            # The sources of guesses take turns, so that a rich one cannot use up the budget.
            source = queue.popleft()
            if guess := next((one for one in source if self._is_worth_sending(one.shape)), None):
                queue.append(source)
                self._try(replace(guess.shape, name=""), guess.aim)

    def _can_go_on(self) -> bool:
        return self.budget > 0 and self._troubles < _MOST_TROUBLES

    def _is_worth_sending(self, shape: Shape) -> bool:
        if replace(shape, name="") in self._tried or any(guesses.has_all_of(shape, one) for one in self._harmful):
            return False
        return guesses.is_sendable(shape)

    def _try(self, shape: Shape, aim: Sequence[Block] = ()) -> None:
        """A seed has a name, and a guess has none."""
        if not self._can_go_on():
            return
        self._tried.add(replace(shape, name=""))
        sent = self._send(shape, awaited=aim)
        if not self._is_news(sent):
            return
        if not shape.name and sent.fate is not Fate.ENDED_THE_SERVER:
            shape, sent = self._simplified(shape, sent)
        self._keep(shape, sent)

    def _is_news(self, sent: Sent) -> bool:
        """A request that goes wrong in no other code than an earlier one most likely shows the same bug."""
        if sent.fate in (Fate.WENT_WRONG, Fate.ENDED_THE_SERVER):
            return not self._harmful or not self._blocks_of_harmful.issuperset(sent.new_blocks)
        return sent.fate is Fate.ANSWERED and bool(sent.new_blocks)

    def _keep(self, shape: Shape, sent: Sent) -> None:
        self.kept.append(Kept(shape, sent.status, sent.fate is not Fate.ANSWERED))
        if sent.fate is Fate.ANSWERED:
            self._follow(shape, [*sent.clues, *self._send(shape, study=True).clues])
        else:
            self._harmful.append(shape)
            self._blocks_of_harmful.update(sent.new_blocks)

    def _simplified(self, shape: Shape, first: Sent) -> tuple[Shape, Sent]:
        """A guess has all that its ancestors had. What it does not need would mislead whoever reads of it."""
        candidates = list(guesses.simpler(shape))
        while candidates and self._can_go_on():
            simpler = candidates.pop(0)
            if simpler in self._tried:
                continue
            self._tried.add(simpler)
            sent = self._send(simpler, awaited=first.new_blocks)
            if sent.fate is first.fate and (sent.has_run_the_awaited or sent.fate is Fate.WENT_WRONG):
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
        new = [word for word in dict.fromkeys(_words_in(clues)) if word not in self._words]
        self._words += new
        working = [kept.shape for kept in self.kept if not kept.has_gone_wrong]
        asked.append(chain(map(_Guess, self._for_questions(shape, clues)), self._for_numbers(shape, clues)))
        pairs.append(map(_Guess, guesses.combined(shape, working)))
        names.append(_Guess(guess) for word in new for guess in guesses.as_a_name(shape, word))
        for make in guesses.as_a_value, guesses.as_a_name:
            values.append(map(_Guess, chain.from_iterable(map(partial(make, shape), list(self._words)))))

    def _for_questions(self, shape: Shape, clues: Sequence[Clue]) -> Iterator[Shape]:
        yield from guesses.for_lookups(shape, [clue for clue in clues if isinstance(clue, Lookup) and clue.name])
        yield from guesses.with_filler(shape)
        for clue in clues:
            if isinstance(clue, Texts):
                yield from guesses.for_texts(shape, self._place.path, clue)
            elif isinstance(clue, Numeral):
                yield from guesses.for_numeral(shape, self._place.path, clue.text, _ANY_NUMBER)

    def _for_numbers(self, shape: Shape, clues: Sequence[Clue]) -> Iterator[_Guess]:
        numerals = [clue.text for clue in clues if isinstance(clue, Numeral)]
        # The last comparisons that a request passes are those in the code that it was the first to reach.
        for clue in reversed(clues):
            if isinstance(clue, Numbers):
                for guess in guesses.for_numbers(shape, self._place.path, clue, numerals):
                    yield _Guess(guess, [clue.test] if clue.test else ())


def _words_in(clues: Iterable[Clue]) -> Iterator[str]:
    for clue in clues:
        if isinstance(clue, Word):
            yield clue.text
        elif isinstance(clue, Texts):
            # The name of a header may come from the conf, and so be no literal.
            yield from (word.text for text in clue for word in of_literal(text) if isinstance(word, Word))
