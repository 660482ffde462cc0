"""Which variables a frame may still read."""

import sys

from adjourn._os import source_code


def live():
    frame = sys._getframe(1)
    return source_code.live_names(frame.f_code, frame.f_lasti) & {
        "batch",
        "loss",
        "ahead",
        "last",
        "cell",
    }


def test_a_variable_is_live_if_it_may_be_read_before_it_is_assigned():
    ahead, seen = 0, []
    for batch in range(2):
        cell = loss = last = batch + ahead

        def read():
            return cell  # noqa: B023

        ahead = 1
        seen.append(live())
        read()
        seen.append(live())
        abs(loss)
        seen.append(live())
    assert last and seen[:3] == [
        {"cell", "loss", "ahead", "last"},
        {"loss", "ahead", "last"},
        {"ahead", "last"},
    ]
