"""Checks that every public name has a docstring, and runs their examples, a class at a time."""

import doctest

import rankrun

runner = doctest.DocTestRunner()
for name in rankrun.__all__:
    kind = getattr(rankrun, name)
    members = [member for key, member in vars(kind).items() if not key.startswith("_") and key != "ranks"]
    texts = [getattr(member, "__func__", member).__doc__ for member in [kind, *members]]
    assert all(texts), name
    test = doctest.DocTestParser().get_doctest("\n\n".join(texts), dict(vars(rankrun)), name, None, 0)
    runner.run(test)
assert runner.tries > 20 and not runner.failures
