"""Work at a cost linear in the rows, from small blocks of S among rows that lie together.

| File | Job |
| --- | --- |
| ``layout`` | Whether a system's rows are local, and where they lie |
| ``groups`` | Which rows are taken together, and which are their neighbours |
| ``factor`` | Vecchia's sparse inverse Cholesky factor |
| ``likelihood`` | The solver that takes that factor for exact, in a search |
| ``wide`` | Wide rows given the local ones, for that solver |
| ``draws`` | Prior draws at many scattered points |
"""
