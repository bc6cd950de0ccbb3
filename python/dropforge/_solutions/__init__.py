"""The code of the solutions in dataset/solutions, one module for each package that they wrap.

A baseline takes a definition's inputs, converts what is only a convention, such as a log decay to
a linear one, and returns the call that is timed. A solution that packs takes only the constant
inputs, and returns a function of the others.
"""
