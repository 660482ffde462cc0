- id: adjourn-check
  name: adjourn check
  description: Find mistakes in how PyTorch process groups begin and end.
  entry: adjourn check
  language: python
  types_or: [python, jupyter]
  # A group is often ended in another file than the one that opens it, so check the whole tree.
  pass_filenames: false
