"""Learning hyperparameters by L-BFGS-B from several starts.

``fit.py`` hands a model to ``exact.py``, ``linearised.py``, ``variational.py`` or ``counts.py``. Each builds an
``Objective`` and calls ``search``, which ranks the guesses of ``Starts`` and runs ``descend`` from the promising ones,
in ``Coordinates``.

``Starts`` draws on the rest: ``inputs`` (where the rows lie), ``scales`` and ``periods`` (lengthscales and periods to
try), ``stretches`` (directions), ``residuals`` (the least-squares mean), ``weights`` (the mixing of outputs), and
``amplitudes`` and ``subset`` (the output scales and noises that suit each lengthscale).

In shapes, R counts rows, P outputs, V the flat values (R P if each row has every output), and D coordinates.
"""
