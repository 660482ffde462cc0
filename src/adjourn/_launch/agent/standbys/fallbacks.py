"""What the launcher has had to give up of its standbys, and telling the user once."""

from adjourn._model import render
from adjourn._os import console

# From the least loss to the greatest.
COMPILER = "compiler"  # importing torch's compiler early
CALL = "call"  # running as far as `adjourn.standby()`
STANDBYS = "standbys"

_CONSEQUENCES = {
    CALL: "restarts will repeat the code above adjourn.standby(), which a standby could not run",
    STANDBYS: "restarts will repeat the imports, since there are no standbys",
}


class Fallbacks:
    def __init__(self) -> None:
        self._said: set[str] = set()
        self._for_job: set[str] = set()
        self._for_attempt: set[str] = set()

    def begin_attempt(self, code_has_changed: bool) -> None:
        self._for_attempt.clear()
        if code_has_changed:
            self._for_job.clear()

    def allow(self, feature: str) -> bool:
        return feature not in self._for_job | self._for_attempt

    def drop(self, feature: str, reason: str, for_job: bool) -> None:
        """Unless `for_job`, the next attempt tries again."""
        (self._for_job if for_job else self._for_attempt).add(feature)
        if feature in _CONSEQUENCES:
            self.say_once(feature, f"{_CONSEQUENCES[feature]}: {render.first_line(reason)}")

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            console.say(text)
