"""Implements `keep()`, which holds the training state across a restart.

Start with `start.py`, which is what `keep()` does, and then `steps.py`, which is what happens in
each step. `save.py` saves the state at a failure, `restore.py` loads it in the next attempt, and
`way_back.py` leads the script back into its loop. docs/keep.md says what the user sees.

A copy's bytes go from the tensors to memory in `capture.py`, to the folder in `folder_writer.py`,
and back in `sources.py` and `copies.py`.

Nearly all of this runs in a rank. The launcher uses only the parts that hold the memory, write the
folder and put files back. Importing this package imports no torch. These words are used throughout:

- A *commit* is a call of `state.commit()`, which ends a step. A *turn* is one run of the body of a
  loop under `state.resume()`. A *place* is a commit or the start of a turn: a restart goes on at
  one of those.
- A *note* holds one rank's *small state*, which is all but the parameters and the optimizers'
  state. Each rank writes one during backward, at each commit and at each turn.
- A *copy* holds the parameters and the optimizers' state. It is made after a failure, or at a
  commit, and is then called a *snapshot*. A *shard* is a copy of one rank's own tensors. A *base*
  holds the frozen parameters, which copies leave out.
- *Replicas* are ranks with equal tensors. Those that share a memory are a *team*, and write one
  copy together, in *slices*.
- A *slot* is a file in memory with one note, copy or record, behind a header. A *memory* is a set
  of slots. The launcher holds one for all its ranks, and without a launcher each rank has its own.
- A rank's *leader* is the first of the ranks that share its memory. Its *mirror* is the rank on
  another node that takes the *second copy* of its notes and shards.
- A *training* is one call of `keep()` in the script, such as a fold. A *run* is one execution of
  that call on all ranks, so each restart begins a new run. A state's *label* is its run and step.
- An object is *passed* if the script gave it to `keep()`, and *found* if our search came across it.
- The *way back* is the code that a restarted script runs from `keep()` to the kept place.
- A *pass* is one iteration over a whole loader, which as a rule is an epoch.
- An *adapter* calls `keep()` for a framework's training loop, in place of the script.
- A *gap* is a text that names a fault from which the state is not protected.
- A list called `inexact` has the ways in which the resumed job may differ from an undisturbed one.
  The restart prints them after "not exact".
"""
